"use strict";
const tree = JSON.parse(document.getElementById("tree-data").textContent);
const slider = document.getElementById("cut");
const svg = document.getElementById("tree");
const table = document.getElementById("cut-table");
const frame = { left: 56, width: 660, bottom: 328, height: 320 };
const toX = (x) => frame.left + x * frame.width;
const toY = (y) => frame.bottom - y * frame.height;
const figure = (value, digits = 4) =>
  value.toLocaleString("en", Math.abs(value) >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits });

function addShape(name, attributes) {
  const shape = svg.appendChild(document.createElementNS(svg.namespaceURI, name));
  for (const [key, value] of Object.entries(attributes)) shape.setAttribute(key, value);
  return shape;
}

function addRow(section, tag, texts) {
  const row = section.insertRow();
  for (const text of texts) row.appendChild(document.createElement(tag)).textContent = text;
  return row;
}

function drawTree(k, leafColours) {
  svg.replaceChildren();
  for (const y of [0, 0.25, 0.5, 0.75, 1]) {
    addShape("text", { x: frame.left - 6, y: toY(y) + 4, "text-anchor": "end" }).textContent = figure(y * tree.top, 3);
  }
  tree.brackets.forEach((bracket, merge) => {
    const isMade = merge < tree.sizes.length - k;
    addShape("polyline", {
      points: bracket.map(([x, y]) => `${toX(x)},${toY(y)}`).join(" "),
      stroke: isMade ? leafColours[tree.leafUnder[merge]] : "#9aa0a6",
      "stroke-width": 1.6,
      fill: "none",
    });
  });
  tree.leafX.forEach((x, leaf) => addShape("circle", { cx: toX(x), cy: toY(0), r: 4, fill: leafColours[leaf] }));
  const y = toY(tree.cuts[k - 1]);
  addShape("line", { x1: toX(0), x2: toX(1), y1: y, y2: y, stroke: "#24292f", "stroke-dasharray": "6 4" });
}

function drawPoints(leafColours) {
  const canvas = document.getElementById("points");
  const pen = canvas.getContext("2d");
  const inner = canvas.width - 20;
  pen.clearRect(0, 0, canvas.width, canvas.height);
  pen.globalAlpha = 0.65;
  tree.points.forEach(([x, y], point) => {
    pen.fillStyle = leafColours[tree.pointLeaves[point]];
    pen.beginPath();
    pen.arc(10 + x * inner, 10 + (1 - y) * inner, tree.points.length > 1000 ? 2.5 : 5, 0, 2 * Math.PI);
    pen.fill();
  });
}

function fillTable(k, numbers) {
  const body = table.tBodies[0];
  const total = tree.sizes.reduce((left, right) => left + right);
  body.replaceChildren();
  for (let cluster = 0; cluster < k; cluster++) {
    const sum = (term) => numbers.reduce((sofar, number, leaf) => sofar + (number === cluster ? term(leaf) : 0), 0);
    const size = sum((leaf) => tree.sizes[leaf]);
    const means = tree.names.map((_, column) => {
      const count = sum((leaf) => tree.counts[leaf][column]);
      return count ? figure(sum((leaf) => tree.counts[leaf][column] * tree.means[leaf][column]) / count) : "-";
    });
    const row = addRow(body, "td", [cluster, size.toLocaleString("en"), `${((100 * size) / total).toFixed(1)}%`, ...means]);
    const dot = Object.assign(document.createElement("span"), { textContent: "\u25cf " });
    dot.style.color = tree.colours[cluster];
    row.cells[0].prepend(dot);
  }
}

function show() {
  const k = Number(slider.value);
  const numbers = tree.numbers[k - 1];
  const leafColours = numbers.map((number) => tree.colours[number]);
  document.getElementById("cut-label").textContent = k;
  drawTree(k, leafColours);
  drawPoints(leafColours);
  fillTable(k, numbers);
}

function dragCut(event) {
  if (!event.buttons) return;
  const { y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
  slider.value = 1 + tree.brackets.filter((bracket) => toY(bracket[1][1]) < y).length;
  show();
}

addRow(table.tHead, "th", ["Cluster", "Rows", "Share", ...tree.names]);
slider.addEventListener("input", show);
svg.addEventListener("pointerdown", dragCut);
svg.addEventListener("pointermove", dragCut);
show();
