// The run holds the question and its answer. Every tab only shows that state, so a reload loses nothing.
const $ = (selector) => document.querySelector(selector);
const sections = [...document.querySelectorAll("section")];
const videos = sections.map((section) => section.querySelector("video"));
const buttons = Object.fromEntries([...$("#answers").children].map((button) => [button.dataset.answer, button]));
const clock = (seconds) => `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
let state = null; // null while the run does not answer
let shown = { question: "" };
let playing = true;

// The video is played as it arrives, since a long game takes some seconds to replay.
function load(side, pair) {
  const source = new MediaSource(), video = videos[side], { seconds } = state.films[side];
  const fail = (error) => (pair.error ??= error.message);
  URL.revokeObjectURL(video.src);
  video.src = URL.createObjectURL(source);
  video.loop = seconds < 10;
  video.onerror = () => fail(video.error);
  sections[side].querySelector("input").max = seconds;
  sections[side].querySelector(".stills").replaceChildren();
  const feed = async () => {
    const buffer = source.addSourceBuffer('video/webm; codecs="vp9"');
    source.duration = seconds;
    const response = await fetch(`video/${pair.question}/${side}`);
    if (!response.ok) throw new Error(response.statusText);
    const reader = response.body.getReader();
    for (let part; !(part = await reader.read()).done; ) {
      buffer.appendBuffer(part.value);
      await new Promise((resolve) => (buffer.onupdateend = resolve));
    }
    source.endOfStream();
  };
  source.addEventListener("sourceopen", () => feed().catch(fail), { once: true });
  video.onloadeddata = () => pair.ready.add(side);
}

function addStills(side) {
  const strip = sections[side].querySelector(".stills");
  for (const seconds of state.films[side].stills.slice(strip.children.length)) {
    const button = document.createElement("button"), image = button.appendChild(new Image());
    image.src = `still/${state.question}/${side}/${strip.children.length}`;
    image.alt = button.title = `Go to ${clock(seconds)}`;
    button.onclick = () => (videos[side].currentTime = seconds);
    strip.append(button);
  }
}

function play(wanted) {
  playing = wanted;
  $("#play").firstChild.data = playing ? "Pause " : "Play ";
  for (const video of videos) {
    video.defaultPlaybackRate = video.playbackRate = Number($("#speed").value);
    if (!playing) video.pause();
    else if (!video.ended) video.play().catch(() => {}); // the next pair interrupts it
  }
}

function status() {
  if (!state) return "The run has ended or stopped. Your answers are saved; resume it, and this page carries on.";
  if (!state.question && state.left <= 0) return "That was the last question. The agent is training.";
  if (!state.question) return state.left_in_round ? "Next pair…" : "The agent is training. The next pair will appear here.";
  if (state.answer) return `You answered: ${buttons[state.answer].firstChild.data.trim()}. Undo within three seconds.`;
  if (shown.error) return `This pair cannot be shown (${shown.error}). Reload to try again.`;
  return shown.ready.size < 2 ? "Replaying the games…" : "Watch, then answer.";
}

function draw() {
  const question = state?.question ?? "";
  if (question !== shown.question) {
    shown = { question, ready: new Set() };
    if (question) sections.forEach((_, side) => load(side, shown));
    play(Boolean(question));
  }
  $("main").hidden = !question;
  if ($("#status").textContent !== status()) $("#status").textContent = status();
  document.title = question ? "● Which was better?" : "Waiting for the next pair";
  if (state) $("#left").textContent = `${state.env_id} · answers left: ${state.left}, this round: ${state.left_in_round}`;
  if (question) sections.forEach((_, side) => addStills(side));
  const open = question && shown.ready.size === 2 && !shown.error && !state.answer;
  for (const [answer, button] of Object.entries(buttons)) {
    button.disabled = answer === "undo" ? !(question && state.answer) : !open;
    button.classList.toggle("chosen", answer === state?.answer);
  }
}

async function refresh() {
  state = await fetch("state").then((response) => response.json()).catch(() => null);
  draw();
}

for (const [answer, button] of Object.entries(buttons)) {
  button.onclick = () => fetch(`answer/${shown.question}/${answer}`, { method: "POST" }).then(refresh, refresh);
}
sections.forEach((section, side) => {
  const video = videos[side], slider = section.querySelector("input");
  slider.oninput = () => (video.currentTime = Number(slider.value));
  video.onseeked = () => play(playing);
  video.ontimeupdate = video.onloadedmetadata = () => {
    slider.value = video.currentTime;
    section.querySelector("span").textContent = `${clock(video.currentTime)} / ${clock(slider.max)}`;
  };
});
$("#play").onclick = () => play(!playing);
$("#speed").onchange = () => play(playing);
$("#restart").onclick = () => videos.forEach((video) => (video.currentTime = 0));

function changeSpeed(by) {
  const menu = $("#speed");
  menu.selectedIndex = Math.max(0, Math.min(menu.length - 1, menu.selectedIndex + by));
  play(playing);
}

const KEYS = { arrowleft: buttons.left, arrowright: buttons.right, arrowup: buttons.draw, arrowdown: buttons.pass };
Object.assign(KEYS, { u: buttons.undo, p: $("#play"), r: $("#restart") });
const SPEED_KEYS = { "+": 1, "=": 1, "-": -1 };
addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey || event.altKey || !(key in KEYS || key in SPEED_KEYS)) return;
  event.preventDefault();
  if (key in SPEED_KEYS) changeSpeed(SPEED_KEYS[key]);
  else if (!event.repeat) KEYS[key].click(); // a held key must not answer the next pair
});

(async function poll() {
  await refresh();
  setTimeout(poll, 250);
})();
