// The page's end of the worker: its requests, its WebSocket, and the owner's permission to train.

import { Pipe } from "./pipe.js";

export class Device {
  #worker = new Worker("worker.js", { type: "module" });
  #permission = new Int32Array(new SharedArrayBuffer(4));
  #replies = new Map();
  #requests = 0;
  #link = null;

  // `listener` hears of each `view`, of whether the storage `isFull`, and of a `failure`.
  constructor(login, listener) {
    const handlers = {
      view: ({ view }) => listener({ view }),
      saved: () => listener({ isFull: false }),
      unsaved: () => listener({ isFull: true }),
      failed: ({ message }) => listener({ failure: message }),
      reply: (reply) => this.#replies.get(reply.id)(reply),
      connect: ({ memory }) => this.#connect(new Pipe(memory)),
      send: ({ bytes }) => this.#link?.send(bytes),
      disconnect: () => this.disconnect(),
    };
    this.#worker.onmessage = ({ data }) => handlers[data.type](data);
    this.#worker.onerror = (event) => listener({ failure: event.message ?? "The page’s files did not load." });
    this.#worker.postMessage({ type: "start", login, permission: this.#permission });
  }

  // It takes effect even in the middle of training.
  set mayTrain(isAllowed) {
    Atomics.store(this.#permission, 0, Number(isAllowed));
  }

  async request(name, values = [], options = {}) {
    const id = this.#requests++;
    const reply = await new Promise((resolve) => {
      this.#replies.set(id, resolve);
      this.#worker.postMessage({ type: "request", id, name, values, ...options });
    });
    this.#replies.delete(id);
    if (reply.fault) throw new Error(reply.fault);
    return reply.result;
  }

  disconnect() {
    this.#link?.close();
    this.#link = null;
  }

  stop() {
    this.#worker.terminate();
    this.disconnect();
  }

  #connect(pipe) {
    this.disconnect();
    const socket = new WebSocket(new URL("mqtt", location.href).href.replace(/^http/, "ws")), unsent = [];
    const wake = () => this.#worker.postMessage({ type: "wake" });
    const close = () => {
      socket.close();
      pipe.end();
      wake();
    };
    socket.binaryType = "arraybuffer";
    socket.onopen = () => unsent.splice(0).forEach((bytes) => socket.send(bytes));
    socket.onmessage = ({ data }) => (pipe.write(new Uint8Array(data)) ? wake() : close());
    socket.onclose = close;
    this.#link = {
      close,
      send(bytes) {
        if (socket.readyState === WebSocket.CONNECTING) unsent.push(bytes);
        else if (socket.readyState === WebSocket.OPEN) socket.send(bytes);
      },
    };
  }
}
