"""Assignment, center updates and seeding on CUDA."""
