// The phone's motion sensors. motion.py says what a reading holds.

const RADIANS = Math.PI / 180;
const SILENCE_MILLISECONDS = 5000;

function readingOf(event) {
  const { accelerationIncludingGravity: total, acceleration: own, rotationRate: turn } = event;
  const turns = [turn?.alpha, turn?.beta, turn?.gamma].map((degrees) => (degrees == null ? null : degrees * RADIANS));
  const time = (performance.timeOrigin + event.timeStamp) / 1000;
  return [time, total?.x, total?.y, total?.z, own?.x, own?.y, own?.z, ...turns];
}

// Calls `onReading` until `signal` aborts. It resolves at the first reading. Call it straight from a tap.
export async function watchMotion(onReading, signal) {
  if ((await globalThis.DeviceMotionEvent?.requestPermission?.()) === "denied") {
    throw new Error("This page may not use the motion sensors. Allow that in the browser’s settings for this site.");
  }
  await new Promise((resolve, reject) => {
    const silence = new Error("No motion is being sensed. Check that this site may use the motion sensors.");
    setTimeout(() => (signal.aborted ? resolve() : reject(silence)), SILENCE_MILLISECONDS);
    addEventListener("devicemotion", (event) => {
      if (event.accelerationIncludingGravity?.x == null) return;
      onReading(readingOf(event));
      resolve();
    }, { signal });
  });
}
