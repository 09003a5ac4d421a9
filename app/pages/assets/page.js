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

// A live page asks for itself again and changes only what differs, which keeps focus and scrolling.
function patch(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeName !== fresh.nodeName || shown.nodeType !== Node.ELEMENT_NODE) {
    shown.replaceWith(fresh);
    return;
  }
  for (const name of shown.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) shown.setAttribute(name, value);
  const old = [...shown.childNodes];
  const wanted = [...fresh.childNodes];
  wanted.forEach((child, at) => (at < old.length ? patch(old[at], child) : shown.append(child)));
  old.slice(wanted.length).forEach((child) => child.remove());
}

function showConnection(text, lost) {
  const connection = document.getElementById("connection");
  if (connection.textContent !== text) connection.textContent = text;
  connection.classList.toggle("lost", lost);
}

async function refresh() {
  try {
    const response = await fetch(location.pathname, { signal: AbortSignal.timeout(30000) });
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    patch(document.querySelector("main"), fresh.querySelector("main"));
    document.title = fresh.title;
    showConnection("Live", false);
  } catch {
    if (document.querySelector("[data-finished]")) showConnection("The run is over", false);
    else showConnection("The coordinator is not answering; this is what it last said", true);
  }
}

async function follow() {
  const pause = document.getElementById("pause");
  pause.addEventListener("click", () => toggle(pause));
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, 1000));
    if (pause.ariaPressed === "true") showConnection("Paused", false);
    else if (!document.hidden) await refresh();
  }
}

if ("live" in document.body.dataset) follow();
