// LiteRT.js, through its synchronous binding, for interpreter.py. Faults are returned as text.

const DTYPES = { 1: "float32", 2: "int32", 3: "uint8", 4: "int64", 6: "bool", 9: "int8" };

// A module with one function, which applies an instruction of relaxed SIMD.
const RELAXED_SIMD = Uint8Array.of(
  0, 97, 115, 109, 1, 0, 0, 0, 1, 6, 1, 96, 1, 123, 1, 123, 3, 2, 1, 0, 10, 9, 1, 7, 0, 32, 0, 253, 129, 2, 11,
);

export async function loadLiteRt() {
  const build = `./runtime/litert_wasm_${WebAssembly.validate(RELAXED_SIMD) ? "" : "compat_"}internal`;
  const create = (await import(`${build}.js`)).default;
  const wasm = await create({ locateFile: () => `${build}.wasm`, printErr: console.debug });
  wasm.setupLogging();
  const environment = wasm.LiteRtEnvironment.create(null);
  return {
    compile(content) {
      try {
        return borrowing([content], (bytes) => new Model(wasm, environment, bytes));
      } catch (fault) {
        return { fault: String(fault) };
      }
    },
  };
}

// Calls `use` with views of Python's buffers.
export function borrowing(objects, use) {
  const buffers = objects.map((object) => object.getBuffer("u8"));
  try {
    return use(...buffers.map((buffer) => buffer.data));
  } finally {
    buffers.forEach((buffer) => buffer.release());
  }
}

function listed(vector) {
  const items = Array.from({ length: vector.size() }, (_, at) => vector.get(at));
  vector.delete();
  return items;
}

class Model {
  fault = "";
  #owned = [];
  #signatures = {};

  constructor(wasm, environment, content) {
    Object.assign(this, { wasm, environment, address: wasm._malloc(content.length) });
    wasm.HEAPU8.set(content, this.address);
    const model = this.#own(wasm.loadModel(environment, this.address, content.length));
    const options = { accelerator: "wasm", cpuOptions: { numThreads: 1 }, gpuOptions: {}, webNNOptions: {} };
    this.compiled = this.#own(wasm.compileModel(environment, model, options));
    const layouts = {};
    for (let index = 0; index < model.getNumSignatures(); index++) {
      const signature = this.#own(model.getSignature(index));
      const inputs = this.#layout(signature.inputNames(), (at) => model.getInputTensorType(index, at));
      const outputs = this.#layout(signature.outputNames(), (at) => model.getOutputTensorType(index, at));
      this.#signatures[signature.key()] = { index, inputs, outputs };
      layouts[signature.key()] = { inputs, outputs };
    }
    this.signatures = JSON.stringify(layouts, (key, value) => (key === "type" ? undefined : value));
  }

  run(name, inputBlock, outputBlock) {
    const { wasm } = this, { READ, WRITE } = wasm.LiteRtTensorBufferLockMode;
    const signature = this.#signatures[name];
    try {
      signature.buffers ??= signature.inputs.map(({ type }) => this.#own(wasm.LiteRtTensorBuffer.createManaged(
        this.environment, wasm.LiteRtTensorBufferType.HOST_MEMORY, type, type.bytes(),
      )));
      borrowing([inputBlock, outputBlock], (inputs, outputs) => {
        signature.buffers.forEach((buffer, at) => {
          const { start, end } = signature.inputs[at], address = buffer.lock(WRITE);
          wasm.HEAPU8.set(inputs.subarray(start, end), address);
          buffer.unlock();
        });
        this.compiled.run(signature.index, signature.buffers).forEach((buffer, at) => {
          const { start, end } = signature.outputs[at], address = buffer.lock(READ);
          outputs.set(wasm.HEAPU8.subarray(address, address + end - start), start);
          buffer.unlock();
          buffer.delete();
        });
      });
      return "";
    } catch (fault) {
      return String(fault);
    }
  }

  release() {
    this.#owned.reverse().forEach((object) => object.delete());
    this.wasm._free(this.address);
  }

  #own(object) {
    this.#owned.push(object);
    return object;
  }

  // Places tensors one after another in a block of bytes.
  #layout(names, typeOf) {
    let end = 0;
    return listed(names).map((name, at) => {
      const type = this.#own(typeOf(at)), shape = listed(this.#own(type.layout()).dimensions());
      const start = Math.ceil(end / 16) * 16;
      end = start + type.bytes();
      return { name, type, shape, dtype: DTYPES[type.elementType().value], start, end };
    });
  }
}
