// The owner's choices: the invitation, joining and pausing, examples, predictions and deleting.

import { Device } from "./device.js";
import { watchMotion } from "./motion.js";
import { $, draw, element, labelText, percent, sentence } from "./view.js";

const KEY = "pocketfed", FORMAT = 1;
const MAX_FILE_BYTES = 200e6;
const COUNTDOWN_SECONDS = 2, RECORDING_SECONDS = 10, SENSING_MILLISECONDS = 200;

const state = { saved: {}, view: null, obstacle: null, failure: null, isFull: false, isCharging: null, sensing: null };
let device, wakeLock;

function update(changes = {}) {
  Object.assign(state, changes);
  const { isJoined, isPaused, needsCharger } = state.saved;
  const mayTrain = Boolean(isJoined && !isPaused && !(needsCharger && state.isCharging === false));
  if (device) device.mayTrain = mayTrain;
  keepAwake((mayTrain && state.view?.isJoined && !state.failure) || state.sensing || $("recording").open);
  draw(state, actions);
}

function remember(changes) {
  update({ saved: { ...state.saved, ...changes, format: FORMAT } });
  localStorage.setItem(KEY, JSON.stringify(state.saved));
}

// The browser takes the lock back whenever the page is hidden.
function keepAwake(isWanted) {
  if (isWanted && !document.hidden) {
    wakeLock ??= navigator.wakeLock?.request("screen").catch(() => null);
  } else {
    wakeLock?.then((lock) => lock?.release());
    wakeLock = undefined;
  }
}

function reporting(action) {
  return async (...values) => {
    try {
      await action(...values);
    } catch (fault) {
      $("trouble-text").textContent = sentence(fault.message);
      $("trouble").showModal();
    }
  };
}

// Takes the login out of the address bar. Joining under another name needs the owner's consent again.
function readInvitation() {
  const fields = new URLSearchParams(location.hash.slice(1));
  history.replaceState(null, "", location.pathname);
  state.saved = JSON.parse(localStorage.getItem(KEY)) ?? {};
  if (!fields.get("id")) return;
  const login = { id: fields.get("id"), fleet: fields.get("fleet") ?? "default", username: fields.get("username"), password: fields.get("password") };
  const isSame = login.id === state.saved.login?.id && login.fleet === state.saved.login.fleet;
  remember({ login, isJoined: isSame && state.saved.isJoined });
}

function takeFiles(input) {
  const files = [...input.files];
  input.value = "";
  const large = files.find((file) => file.size > MAX_FILE_BYTES);
  if (large) throw new Error(`The file “${large.name}” is too large. This page takes up to ${MAX_FILE_BYTES / 1e6} MB.`);
  return files;
}

async function record(label) {
  const stopping = new AbortController(), readings = [];
  let start;
  const finished = new Promise((resolve) => ($("recording").onclose = resolve));
  const show = (step, share) => {
    $("recording-step").textContent = step;
    $("recording-progress").value = share;
  };
  $("recording-label").textContent = label;
  show("Get ready", 0);
  Object.assign($("recording"), { returnValue: "" }).showModal();
  update();
  try {
    await watchMotion((reading) => {
      const seconds = reading[0] - (start ??= reading[0] + COUNTDOWN_SECONDS);
      if (seconds < 0) return show(`Start now. Recording in ${Math.ceil(-seconds)}…`, 0);
      readings.push(reading);
      show("Recording. Keep going", seconds / RECORDING_SECONDS);
      if (seconds >= RECORDING_SECONDS) $("recording").close("done");
    }, stopping.signal);
    await finished;
  } finally {
    stopping.abort();
    $("recording").close();
    update();
  }
  if ($("recording").returnValue !== "done") return;
  navigator.vibrate?.(100);
  await device.request("record", [label, readings], { changesFiles: true });
}

async function sense() {
  if (state.sensing) return state.sensing.abort();
  const sensing = new AbortController(), readings = [];
  $("guess").textContent = "…";
  $("certainty").textContent = "Move your phone";
  update({ sensing });
  $("live").scrollIntoView({ block: "center" });
  try {
    await watchMotion((reading) => readings.push(reading), sensing.signal);
    while (!sensing.signal.aborted) {
      const prediction = await device.request("sense", [readings.splice(0)]);
      if (prediction) {
        $("guess").textContent = labelText(prediction.label);
        $("certainty").textContent = prediction.confidence === null ? "" : `${percent(prediction.confidence)} sure`;
      }
      await new Promise((resolve) => setTimeout(resolve, SENSING_MILLISECONDS));
    }
  } finally {
    sensing.abort();
    update({ sensing: null });
  }
}

async function predict({ target }) {
  for (const file of takeFiles(target)) {
    const predictions = await device.request("predict", [file.name], { file });
    $("predictions").replaceChildren(...predictions.map(({ label, confidence }, at) => element(
      "li", "", element("span", `${at + 1}. ${labelText(label)}`), element("small", confidence === null ? "" : `${percent(confidence)} sure`),
    )));
  }
}

async function deleteEverything() {
  $("deleting").close();
  state.sensing?.abort();
  remember({ isJoined: false });
  await Promise.race([device.request("leave"), new Promise((resolve) => setTimeout(resolve, 2000))]);
  device.stop();
  localStorage.removeItem(KEY);
  for (const { name } of await indexedDB.databases()) {
    if (!/^\/(fleet-|bytecode$)/.test(name)) continue;
    await new Promise((onsuccess, onerror) => Object.assign(indexedDB.deleteDatabase(name), { onsuccess, onerror }));
  }
  update({ saved: {}, obstacle: ["deleted", "Everything is deleted", "To take part again, open your link once more."] });
}

const actions = {
  record: reporting(record),
  remove: reporting((name) => device.request("remove", [name], { changesFiles: true })),
};

function listen() {
  const taps = {
    join: async () => {
      remember({ isJoined: true, isPaused: false });
      $("privacy").open = false;
      navigator.storage?.persist?.();
      await device.request("join");
    },
    leave: async () => {
      remember({ isJoined: false });
      await device.request("leave");
    },
    pause: () => remember({ isPaused: !state.saved.isPaused }),
    charger: () => remember({ needsCharger: $("charger").checked }),
    retry: () => (state.failure ? location.reload() : device.request("join")),
    sense,
    delete: () => $("deleting").showModal(),
    keep: () => $("deleting").close(),
    "really-delete": deleteEverything,
    "recording-cancel": () => $("recording").close(),
    "trouble-close": () => $("trouble").close(),
  };
  for (const [id, action] of Object.entries(taps)) $(id).onclick = reporting(action);
  $("try-file").onchange = reporting(predict);
  $("file").onchange = reporting(async ({ target }) => {
    for (const file of takeFiles(target)) await device.request("add", [file.name], { file, changesFiles: true });
  });
  const reconnect = () => device?.request("reconnect");
  addEventListener("online", reconnect);
  addEventListener("offline", () => device?.disconnect());
  addEventListener("hashchange", () => location.reload());
  document.addEventListener("visibilitychange", () => {
    if (document.hidden) $("recording").close();  // The sensors stop, so the recording would be cut short.
    else reconnect();
    update();
  });
  navigator.getBattery?.().then((battery) => {
    battery.onchargingchange = () => update({ isCharging: battery.charging });
    battery.onchargingchange();
  });
}

// Two tabs would overwrite each other's storage, so a second one waits for the first to close.
function run() {
  const waiting = setTimeout(() => update({ obstacle: ["unusable", "Already open", "This page is open in another tab. Close that one to carry on here."] }), 1000);
  navigator.locks.request(KEY, () => {
    clearTimeout(waiting);
    if (state.obstacle) return location.reload();  // The other tab may have changed what is saved.
    device = new Device(state.saved.login, update);
    $("privacy").open = !state.saved.isJoined;
    update();
    if (state.saved.isJoined) reporting(() => device.request("join"))();
    return new Promise(() => {});
  });
}

listen();
try {
  readInvitation();
  if (!state.saved.login) {
    state.obstacle = ["no-link", "You need an invitation", "Open the link, or scan the QR code, that you were given."];
  } else if (!globalThis.crossOriginIsolated) {
    state.obstacle = ["unusable", "This browser can’t take part", "Open your link in a recent Chrome or Safari, and not inside another app."];
  } else {
    run();
  }
} catch {
  state.obstacle = ["unusable", "This page can’t keep anything", "Allow this site to store data, and open your link again."];
}
update();
