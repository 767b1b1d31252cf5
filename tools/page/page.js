// The run holds the questions and answers. Every tab only shows that state, so a reload loses nothing.
const $ = (selector) => document.querySelector(selector);
const SPEEDS = [0.5, 1, 2, 4, 8, 16, 32];
const CLIP_STEPS = 150; // up to here a pair loops at the game's own speed
const WATCH_SECONDS = 12; // a longer pair opens at the speed that shows it in this time
const answers = Object.fromEntries([...$("#answers").children].map((button) => [button.dataset.answer, button]));
const player = new Player([...$("#films").children], drawControls);
const latest = new Player([$("#latest")]);
let films = new Map();
let state = null; // the last that the run sent
let connected = false;
let shownId = "";
let chosenSpeed = null;
let notice = { text: "", fault: false };
let sending = Promise.resolve();
let answered = ""; // the pair whose answer is on its way

function setText(selector, text) {
  if ($(selector).textContent !== text) $(selector).textContent = text;
}

function clock(steps) {
  const seconds = Math.floor(steps / STEPS_A_SECOND);
  return `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}`;
}

const view = () => (!state ? "" : state.ending || !connected ? "ended" : state.pairs.length ? "pair" : "training");

function status() {
  if (!state) return "The run does not answer yet. This page keeps trying.";
  const ending = {
    finished: "Finished. The run has used your answers, and needs no more.",
    stopped: "Stopped, and saved with every answer.",
    failed: "The run failed. Your answers are saved.",
  }[state.ending?.kind];
  if (ending) return ending;
  if (!connected) return "Disconnected: the run does not answer. Every answer that it confirmed is saved.";
  if (view() === "training") {
    const { seconds } = state.training;
    if (seconds === null) return "No more questions are due. The agent is training.";
    const wait = seconds < 90 ? `${Math.max(5, 5 * Math.round(seconds / 5))} seconds` : `${Math.round(seconds / 60)} minutes`;
    return `The agent is training. The next round comes in about ${wait}.`;
  }
  const error = player.films.find((film) => film.error)?.error;
  return error ? `This pair cannot be shown (${error}). Pass, or stop the run.` : "";
}

function drawControls() {
  if (view() !== "pair") return;
  const broken = player.films.some((film) => film.error);
  for (const [name, button] of Object.entries(answers)) button.disabled = !player.seen && !(broken && name === "pass");
  $("#slider").max = player.length;
  $("#slider").value = Math.floor(player.time);
  $("#play").firstChild.data = player.playing ? "Pause " : "Play ";
  setText("#time", `${clock(Math.min(player.time, player.length))} / ${clock(player.length)}`);
  document.body.dataset.playing = player.seen ? state.pairs[0].number : "";
  if (broken) drawStatus();
}

function drawStatus() {
  if (view() === "ended" && !notice.fault) notice = { text: "" };
  setText("#status", [notice.text, status()].filter(Boolean).join(" ") || "Watch, then answer.");
  $("#status").className = notice.fault || !connected || state.ending?.kind === "failed" ? "fault" : "";
}

// Keeps the films of the pair on show, and the start of those to come.
function fetchFilms() {
  const all = state.training?.latest ? [state.training.latest] : state.pairs.flatMap((pair) => pair.films);
  const kept = new Map(all.map((film) => [film.name, films.get(film.name) ?? new Film(film, state.sheet)]));
  const counts = new Map(all.slice(0, 4).reverse().map((film) => [film.name, 4]));
  for (const film of all.slice(0, 2)) counts.set(film.name, Infinity);
  for (const [name, film] of new Map([...films, ...kept])) film.fetchUpTo(counts.get(name) ?? 0);
  films = kept;
}

function setSpeed(speed) {
  $("#speed").value = player.speed = speed;
}

function drawPair() {
  const [pair] = state.pairs;
  if (pair.id === shownId) return;
  shownId = pair.id;
  const steps = Math.max(...pair.films.map((film) => film.steps));
  player.loop = steps <= CLIP_STEPS;
  const fitting = SPEEDS.find((speed) => speed >= 1 && steps / STEPS_A_SECOND / speed <= WATCH_SECONDS);
  setSpeed(chosenSpeed ?? fitting ?? SPEEDS.at(-1));
  player.show(pair.films.map((film) => films.get(film.name)));
}

function drawTraining() {
  const { curve, events, latest: game } = state.training;
  setText("#steps", `${state.step.toLocaleString("en")} of ${state.total.toLocaleString("en")} steps`);
  $("progress").value = state.step / state.total;
  const scores = curve.map(([, score]) => score), low = Math.min(...scores), high = Math.max(...scores);
  const x = (step) => 35 + (260 * step) / state.step, y = (score) => 124 - (118 * (score - low)) / (high - low || 1);
  $("polyline").setAttribute("points", curve.map(([step, score]) => `${x(step)},${y(score)}`).join(" "));
  setText("#high", curve.length ? high.toFixed(1) : "No game has ended yet.");
  setText("#low", curve.length ? low.toFixed(1) : "");
  $("#events-title").hidden = $("#events").hidden = !events;
  const item = (textContent) => Object.assign(document.createElement("li"), { textContent });
  $("#events").replaceChildren(...(events?.length ? events : ["nothing yet"]).map(item));
  $("#latest").parentNode.hidden = !game;
  if (game && latest.films[0] !== films.get(game.name)) {
    Object.assign(latest, { loop: true, speed: game.steps > CLIP_STEPS ? 4 : 1 }).show([films.get(game.name)]);
  }
}

function drawEnding() {
  const kind = state.ending?.kind ?? "disconnected";
  const advice = {
    finished: "To see what the agent learned:",
    stopped: "To carry on, here on this page:",
    failed: "Mend that cause, and then carry on:",
    disconnected: "If it is still running, restore the connection or tunnel. If it was killed, carry on with:",
  };
  setText("#cause", state.ending?.cause ?? "");
  setText("#folder", state.folder);
  setText("#advice", advice[kind]);
  setText("#command", state.ending?.command ?? state.resume);
}

function draw() {
  drawStatus();
  if (!state) return;
  for (const name of ["pair", "training", "ended"]) $(`#${name}`).hidden = view() !== name;
  $("#undo").hidden = view() === "ended";
  $("#undo").disabled = !state.undo;
  setText("#question", state.question || "Which was better?");
  setText("#left", `${state.env_id} · answers left: ${state.left}, this round: ${state.left_in_round}`);
  setText("#help", `The agent is ${state.agent}. A draw and a pass each use up an answer.`);
  document.title = { pair: "● Which was better?", training: "Training", ended: state.ending?.kind ?? "disconnected" }[view()];
  fetchFilms();
  if (view() !== "pair") (shownId = document.body.dataset.playing = ""), (player.films = []);
  if (view() !== "training") latest.films = [];
  ({ pair: drawPair, training: drawTraining, ended: drawEnding })[view()]();
}

function receive(newer) {
  if (!connected || newer.version >= state.version) state = newer;
  connected = true;
  draw();
}

// One at a time, so that Undo straight after an answer takes back that answer.
function send(action, id) {
  sending = sending.then(async () => {
    const what = action === "undo" ? "Undo" : "That answer";
    try {
      if (action === "undo" && !state.undo) throw new Error("there is no answer to take back");
      const options = { method: "POST", signal: AbortSignal.timeout(10_000) };
      const response = await fetch(`answer/${id ?? state.undo}/${action}`, options), body = await response.json();
      if (!response.ok) throw new Error(body.refused);
      notice = { text: action === "undo" ? "Taken back. Answer this pair again." : `Saved: ${action}.` };
      receive(body);
    } catch (error) {
      notice = { text: `${what} did not get through: ${error.constructor === Error ? error.message : "no reply from the run"}.`, fault: true };
      draw();
    }
    answered = "";
  });
}

function answer(action) {
  if (view() === "ended") send(action, "none");
  if (view() !== "pair" || answered === shownId) return;
  if (answers[action].disabled) {
    notice = { text: "Not counted: this pair was not on show yet.", fault: true };
    return drawStatus();
  }
  send(action, (answered = shownId));
}

function changeSpeed(by) {
  setSpeed((chosenSpeed = SPEEDS[SPEEDS.indexOf(player.speed) + by] ?? player.speed));
}

const ACTIONS = {
  arrowleft: () => answer("left"),
  arrowright: () => answer("right"),
  arrowup: () => answer("draw"),
  arrowdown: () => answer("pass"),
  u: () => send("undo"),
  p: () => player.toggle(),
  r: () => Object.assign(player, { time: 0, playing: true }),
  e: () => Object.assign(player, { time: player.length, playing: false }),
  "+": () => changeSpeed(1),
  "=": () => changeSpeed(1),
  "-": () => changeSpeed(-1),
};
addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  const ownArrows = key.startsWith("arrow") && event.target.matches("input, select");
  if (event.ctrlKey || event.metaKey || event.altKey || ownArrows || !Object.hasOwn(ACTIONS, key) || !state) return;
  event.preventDefault();
  if (!event.repeat) ACTIONS[key](); // a held key must not answer the next pair
});

const once = (action) => (event) => event.detail > 1 || action(); // nor must a double click
for (const [name, button] of Object.entries(answers)) button.onclick = once(() => answer(name));
$("#undo").onclick = ACTIONS.u;
$("#play").onclick = ACTIONS.p;
$("#restart").onclick = ACTIONS.r;
$("#end").onclick = ACTIONS.e;
$("#faster").onclick = ACTIONS["+"];
$("#slower").onclick = ACTIONS["-"];
$("#slider").oninput = (event) => Object.assign(player, { time: Number(event.target.value), playing: false });
$("#speed").append(...SPEEDS.map((speed) => new Option(speed < 1 ? "½×" : `${speed}×`, speed)));
$("#speed").onchange = (event) => setSpeed((chosenSpeed = Number(event.target.value)));

(async function poll() {
  for (;;) {
    try {
      const response = await fetch(`state?seen=${connected ? state.version : ""}`, { signal: AbortSignal.timeout(10_000) });
      receive(await response.json());
    } catch {
      connected = false;
      draw();
      await pause(500);
    }
  }
})();
