"use strict";

// Pointing at a run in the legend, or pressing it, brings its lines forward in every chart.
const legend = [...document.querySelectorAll(".legend button")];

function bringForward(pointed) {
  const chosen = legend.filter((button) => button === pointed || button.ariaPressed === "true");
  const runs = new Set(chosen.map((button) => button.dataset.run));
  for (const line of document.querySelectorAll("g[data-run]")) {
    line.classList.toggle("behind", runs.size > 0 && !runs.has(line.dataset.run));
  }
}

function toggle(button) {
  button.ariaPressed = String(button.ariaPressed !== "true");
}

for (const button of legend) {
  button.addEventListener("pointerenter", () => bringForward(button));
  button.addEventListener("pointerleave", () => bringForward());
  button.addEventListener("click", () => {
    toggle(button);
    bringForward();
  });
}
