// Starts Python, and passes messages between it and the page. The device itself is phone.py.

import { borrowing, loadLiteRt } from "./litert.js";
import { Pipe } from "./pipe.js";
import { loadPyodide } from "./runtime/pyodide.mjs";

const TICK_MILLISECONDS = 100;
const BYTECODE = "/bytecode";
let pyodide, phone, storage, isWorkQueued = false, queue = Promise.resolve();

// Pyodide reads element 0 between bytecodes, and raises the signal that it finds there.
const timer = {
  due: Infinity,
  signal: 0,
  get 0() {
    if (Date.now() < this.due) return 0;
    this.due = Infinity;
    return this.signal;
  },
  set 0(_) {},
};

function connect() {
  const pipe = new Pipe();
  postMessage({ type: "connect", memory: pipe.memory });
  return Object.assign(pipe, {
    send: (content) => postMessage({ type: "send", bytes: borrowing([content], (bytes) => bytes.slice()) }),
    close: () => postMessage({ type: "disconnect" }),
  });
}

async function download(name) {
  const response = await fetch(`runtime/${name}`);
  if (!response.ok) throw new Error(`${name}: ${response.statusText}`);
  return { content: await response.arrayBuffer(), etag: response.headers.get("Etag") };
}

// Loads a folder from the browser's storage, and returns an object that can `save` it there again.
async function storedFolder(path) {
  const { FS } = pyodide;
  FS.mkdir(path);
  const { mount } = FS.mount(FS.filesystems.IDBFS, {}, path);
  const copy = (isLoad) => new Promise((resolve, reject) => {
    mount.type.syncfs(mount, isLoad, (fault) => (fault ? reject(fault) : resolve()));
  });
  await copy(true);
  return { save: () => copy(false) };
}

// Python's bytecode is kept between visits. It is valid while its source has the same time, so each archive's
// files get a time that follows from its hash.
function install({ content, etag }) {
  pyodide.runPython(`
import io, os, site, sys, zipfile
sys.pycache_prefix, sys.dont_write_bytecode = "${BYTECODE}", False

def install(content, time):
    with zipfile.ZipFile(io.BytesIO(content.to_bytes())) as archive:
        for member in archive.infolist():
            os.utime(archive.extract(member, site.getsitepackages()[0]), (time, time))
install`)(content, parseInt(etag.match(/[0-9a-f]{7}/)[0], 16));
}

async function save() {
  await storage.save().then(() => postMessage({ type: "saved" }), () => postMessage({ type: "unsaved" }));
}

async function start({ login, permission }) {
  let litert, archives;
  [pyodide, litert, ...archives] = await Promise.all([
    loadPyodide(), loadLiteRt(), download("numpy.zip"), download("device.zip"),
  ]);
  archives.splice(0).forEach(install);
  const folder = `/fleet-${encodeURIComponent(login.fleet)}`;
  const bytecode = await storedFolder(BYTECODE);
  storage = await storedFolder(folder);
  const host = {
    litert,
    connect,
    mayTrain: () => Atomics.load(permission, 0) === 1,
    show: (view) => postMessage({ type: "view", view: JSON.parse(view) }),
    signalAfter: (seconds, signal) => Object.assign(timer, { signal, due: Date.now() + 1000 * seconds }),
    predictor: (state) => pyodide.pyimport("pocketfed.commands.predict").Predictor(state),
  };
  const broker = `mqtt://${location.host}`;
  phone = pyodide.pyimport("pocketfed.edge_client.browser.phone").Phone(host, folder, JSON.stringify({ ...login, broker }));
  await bytecode.save().catch(() => {});  // Without it, the next visit is only slower.
  pyodide.setInterruptBuffer(timer);
  setInterval(step, TICK_MILLISECONDS);
  step();
}

function fail(fault) {
  phone = undefined;
  postMessage({ type: "failed", message: String(fault?.message ?? fault) });
}

// Jobs and requests take turns, so that no file changes while the folder is being saved.
function enqueue(action) {
  queue = queue.then(action).catch(fail);
}

function step() {
  phone?.serve();
  if (!phone || isWorkQueued) return;
  isWorkQueued = true;
  enqueue(async () => {
    isWorkQueued = false;
    if (!phone?.work()) return;
    await save();
    step();
  });
}

async function answer({ id, name, values, file, changesFiles }) {
  const content = file ? [await file.arrayBuffer()] : [];
  const reply = JSON.parse(phone.request(name, JSON.stringify(values), ...content));
  if (changesFiles) await save();
  postMessage({ type: "reply", id, ...reply });
  step();
}

onerror = fail;
onmessage = ({ data }) => {
  if (data.type === "start") enqueue(() => start(data));
  else if (data.type === "request") enqueue(() => phone && answer(data));
  else step();
};
