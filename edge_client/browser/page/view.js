// Draws the page from its state. Text from files and from the plan is only ever set as text.

export const $ = (id) => document.getElementById(id);
export const percent = (share) => `${Math.round(100 * share)}%`;
export const sentence = (text) => text[0].toUpperCase() + text.slice(1) + (/[.?]$/.test(text) ? "" : ".");
export const labelText = (label) => [label].flat().map((each) => (each.toPrecision ? +each.toPrecision(4) : each)).join(", ");
const counted = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

export function element(tag, text, ...children) {
  const made = Object.assign(document.createElement(tag), { textContent: text });
  made.append(...children);
  return made;
}

// Returns the state's name, a headline and an explanation.
function status({ saved, view, obstacle, failure, isCharging }) {
  if (obstacle) return obstacle;
  if (failure) return ["stopped", "Something went wrong", "Check your connection, and try again. Your examples are kept."];
  if (!view?.data) return ["loading", "Getting ready", "The first visit downloads about 13 MB. Later ones are quick."];
  if (view.fault?.isLogin) {
    return ["denied", "This link no longer works", "It has been withdrawn, or was not copied whole. Ask whoever invited you for a new one."];
  }
  if (view.fault) return ["stopped", "This phone can’t take part", sentence(view.fault.message.trim().split("\n").at(-1))];
  if (!saved.isJoined) {
    return ["out", "Ready when you are", "Help train a shared model. Your phone learns from your own examples, and shares only what it has learned. You can leave at any time."];
  }
  if (!view.isConnected) return ["connecting", "Connecting", "This phone carries on by itself as soon as it gets through."];
  if (saved.isPaused) return ["paused", "Paused", "This phone is not learning. It still receives new models."];
  if (!view.hasPlan) return ["waiting", "Waiting for the start", "You’re connected. Keep this page open until training begins."];
  if (!view.data.examples) {
    return ["needs-data", "Add your examples", view.plan?.canRecord ? "Record each movement below, and learning starts by itself." : "Choose a file below, and learning starts by itself."];
  }
  if (saved.needsCharger && !isCharging) return ["unplugged", "Waiting for the charger", "Plug this phone in, and it carries on."];
  if (view.task?.kind === "train") return ["training", "Learning", `This is round ${view.task.round}. Keep this page open.`];
  const last = view.trainedRound ? `It last learned in round ${view.trainedRound}.` : "This phone learns when it is asked.";
  return ["ready", "Taking part", `${last} Keep this page open.`];
}

function dataSummary({ data, plan }, isFull) {
  const parts = [];
  if (isFull) parts.push("This phone’s storage is full, so the latest changes will be lost when you close the page.");
  if (data.problem) parts.push(`The model can’t use these yet: ${data.problem}.`);
  if (data.examples) parts.push(`${counted(data.examples, "example")}, kept on this phone.`);
  if (data.omittedRows) parts.push(`Left out: ${counted(data.omittedRows, "damaged row")}.`);
  if (data.omittedFiles) parts.push(`Left out: ${counted(data.omittedFiles, "file")} that the model can’t read.`);
  if (plan?.canRecord) parts.push("Tap a movement to record it for ten seconds.");
  else if (plan?.whyNotRecord) parts.push(`You can’t record here: ${plan.whyNotRecord}.`);
  return parts.join(" ") || (data.files.length ? "Kept on this phone." : "A copy of what you choose is kept on this phone.");
}

function scoreTexts({ score, round, isReleased }) {
  const origin = isReleased ? `This model is from round ${round}.` : `This model is still learning, after ${counted(round, "round")}.`;
  if (!score) return ["", origin];
  if (score.baseline === 1) return ["", `There is no score until you have examples of more than one kind. ${origin}`];
  const rows = score.isValidation ? `on ${counted(score.count, "example")} of yours that it never learns from`
    : `on your ${counted(score.count, "example")}, which it also learns from, so it may do worse on new ones`;
  if (score.accuracy === null) return ["", `Measured ${rows}: ${score.figures}. ${origin}`];
  const more = score.figures && `${sentence(score.figures)} `;
  const baseline = score.baseline == null ? "" : `Always giving the commonest answer would get ${percent(score.baseline)}. `;
  return [`${percent(score.accuracy)} right`, `That is ${rows}. ${baseline}${more}${origin}`];
}

let drawnLists = "";

// The lists are replaced only when they change, or a tap could land on a button that has just gone.
function drawLists({ data, plan }, actions) {
  const lists = JSON.stringify([data.files, plan?.labels, plan?.canRecord]);
  if (lists === drawnLists) return;
  drawnLists = lists;
  $("labels").replaceChildren(...(plan?.labels.length ? plan.labels : ["motion"]).map((label) => {
    const count = data.files.filter((file) => file.label === label).length;
    const button = element("button", "", element("span", label), element("small", count ? `✓ ${count}×` : "Record"));
    return Object.assign(button, { value: label, onclick: () => actions.record(label) });
  }));
  $("files").replaceChildren(...data.files.map(({ name, label }) => {
    const title = label === null ? name : `Recording of “${label}”`;
    const remove = Object.assign(element("button", "Remove"), { ariaLabel: `Remove ${title}`, onclick: () => actions.remove(name) });
    return element("li", "", element("span", title), remove);
  }));
}

function setText(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

export function draw(state, actions) {
  const { saved, view } = state, [name, headline, explanation] = status(state);
  const isLoaded = Boolean(view?.data) && !state.obstacle && !state.failure;
  const isIn = isLoaded && saved.isJoined && !view.fault;
  const shown = {
    join: name === "out", pause: isIn, leave: isIn || (isLoaded && name === "stopped"), retry: name === "stopped", "charger-row": isIn && state.isCharging !== null,
    progress: ["loading", "training", "ready"].includes(name), privacy: !state.obstacle, data: isLoaded, model: isLoaded && view.model,
    more: state.failure || (isLoaded && view.log.length), delete: saved.login && !state.obstacle,
    "sent-scores": !view?.plan?.isPrivate, "sent-private": view?.plan?.isPrivate, recorder: view?.plan?.canRecord,
    sense: view?.model?.senses, "try-file-row": !view?.model?.senses, live: state.sensing,
  };
  for (const [id, isShown] of Object.entries(shown)) $(id).hidden = !isShown;
  $("status").dataset.state = name;
  $("charger").checked = Boolean(saved.needsCharger);
  if (isLoaded) $("progress").value = view.task?.progress ?? 0;
  setText("who", saved.login ? `This phone is “${saved.login.id}”` : "");
  setText("headline", headline);
  setText("explanation", explanation);
  setText("pause", saved.isPaused ? "Carry on" : "Pause");
  setText("sense", state.sensing ? "Stop" : "Try it");
  setText("log", [...(view?.log ?? []), view?.fault?.message ?? "", state.failure ?? ""].join("\n").trim());
  if (!isLoaded) return;
  setText("data-summary", dataSummary(view, state.isFull));
  drawLists(view, actions);
  if (view.model) scoreTexts(view.model).forEach((text, at) => setText(["score", "score-note"][at], text));
}
