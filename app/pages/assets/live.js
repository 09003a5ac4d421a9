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

async function follow() {
  const pause = document.getElementById("pause");
  const connection = document.getElementById("connection");
  const isPaused = () => pause.ariaPressed === "true";
  const sleep = () => new Promise((resolve) => setTimeout(resolve, 1000));
  const hasEnded = () => ["finished", "stopped", "failed"].includes(contact.state);
  let contact = { state: connection.dataset.state, words: connection.textContent };
  let unshown = null;
  let endings = 0;

  function show() {
    if (unshown && !isPaused()) {
      patch(document.querySelector("main"), unshown.querySelector("main"));
      document.title = unshown.title;
      unshown = null;
      showReadout();
    }
    let words = contact.words;
    if (isPaused()) words = contact.state === "live" ? "Paused" : `Paused. ${words}`;
    if (connection.textContent !== words) connection.textContent = words;
    connection.dataset.state = contact.state;
  }

  function receive(text) {
    if (!text.trimEnd().endsWith("</html>")) throw new Error("not a whole page");
    const page = new DOMParser().parseFromString(text, "text/html");
    const { dataset, textContent } = page.getElementById("connection");
    [contact, unshown] = [{ state: dataset.state, words: textContent }, page];
    show();
  }

  async function ask(query, signal) {
    return (await fetch(location.pathname + query, { cache: "no-store", signal })).text();
  }

  // The answer comes when the command ends, and arrives even in a tab that is hidden, paused or frozen.
  // The server keeps only a few tabs waiting, so they pass it on to the others.
  const tabs = new BroadcastChannel("pocketfed");
  function receiveFinal(text) {
    receive(text);
    endings += 1;
  }
  tabs.onmessage = ({ data }) => receiveFinal(data);

  async function waitForEnd() {
    for (; ; await sleep()) {
      try {
        const text = await ask("?end");
        if (text === "later") {
          while (document.hidden) await sleep();
        } else {
          receiveFinal(text);
          tabs.postMessage(text);
        }
      } catch {
        // The coordinator may come back at the same address.
      }
    }
  }

  pause.addEventListener("click", () => {
    toggle(pause);
    show();
  });
  waitForEnd();
  for (;;) {
    await sleep();
    if (isPaused() || document.hidden) continue;
    try {
      const before = endings;
      const text = await ask("", AbortSignal.timeout(15000));
      if (endings === before) receive(text); // Otherwise the final page has overtaken this one.
    } catch {
      if (!hasEnded()) contact = { state: "lost", words: "The coordinator is not answering; this is what it last said" };
      show();
    }
  }
}

if ("live" in document.body.dataset) follow();
