// Bytes from the page to its worker, in shared memory, which the worker can read in the middle of a job.

const CAPACITY = 2 ** 22;  // A device asks for 600 kB at a time.
const WRITTEN = 0, READ = 1, CLOSED = 2;

export class Pipe {
  constructor(memory = new SharedArrayBuffer(12 + CAPACITY)) {
    this.memory = memory;
    this.counts = new Uint32Array(memory, 0, 3);
    this.ring = new Uint8Array(memory, 12);
  }

  get waiting() {
    return (Atomics.load(this.counts, WRITTEN) - Atomics.load(this.counts, READ)) >>> 0;
  }

  isReadable() {
    return Atomics.load(this.counts, CLOSED) === 1 || this.waiting > 0;
  }

  // Returns false if there is no room.
  write(bytes) {
    if (this.waiting + bytes.length > CAPACITY) return false;
    const start = Atomics.load(this.counts, WRITTEN) % CAPACITY;
    this.ring.set(bytes.subarray(0, CAPACITY - start), start);
    this.ring.set(bytes.subarray(CAPACITY - start));
    Atomics.add(this.counts, WRITTEN, bytes.length);
    return true;
  }

  read() {
    const start = Atomics.load(this.counts, READ) % CAPACITY;
    const bytes = this.ring.slice(start, start + this.waiting);
    Atomics.add(this.counts, READ, bytes.length);
    return bytes;
  }

  end() {
    Atomics.store(this.counts, CLOSED, 1);
  }
}
