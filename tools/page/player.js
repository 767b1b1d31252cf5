// Films on one clock. A film comes as sheets of frames, so it needs no video codec, and any frame is one lookup away.
const STEPS_A_SECOND = 15;
const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

class Film {
  constructor({ name, steps }, sheetSize) {
    Object.assign(this, { name, steps, sheetSize, sheets: [], bitmaps: new Map(), wanted: 0, loading: false, error: "" });
  }

  // Fetches sheets until it has `count`. A lower count stops it.
  async fetchUpTo(count) {
    this.wanted = Math.min(count, Math.floor(this.steps / this.sheetSize) + 1);
    if (this.loading) return;
    this.loading = true;
    while (this.sheets.length < this.wanted && !this.error) {
      try {
        const response = await fetch(`film/${this.name}/${this.sheets.length}`);
        if (response.status === 200) this.sheets.push(await response.blob());
        else if (response.status === 500) this.error = await response.text();
        else await pause(100);
        if (this.sheets.length === 1) this.bitmap(0);
      } catch {
        await pause(500); // the page says elsewhere that the run is out of reach
      }
    }
    this.loading = false;
  }

  // Only a few are kept decoded: a long game's would take gigabytes.
  bitmap(number) {
    if (!this.bitmaps.has(number) && this.sheets[number]) {
      const slot = {};
      this.bitmaps.set(number, slot);
      createImageBitmap(this.sheets[number]).then((image) => (slot.image = image), (error) => (this.error = error.message));
    }
    return this.bitmaps.get(number)?.image;
  }

  // Returns whether the frame was at hand.
  draw(step, canvas) {
    const t = Math.min(step, this.steps), number = Math.floor(t / this.sheetSize);
    for (const [other, slot] of this.bitmaps) {
      if (other && (other < number || other > number + 3)) this.bitmaps.delete(other), slot.image?.close();
    }
    const [image] = [0, 1, 2, 3].map((ahead) => this.bitmap(number + ahead));
    if (!image) return false;
    const height = image.height / Math.min(this.sheetSize, this.steps + 1 - number * this.sheetSize);
    if (canvas.height !== height) Object.assign(canvas, { width: image.width, height });
    canvas.getContext("2d").drawImage(image, 0, -height * (t % this.sheetSize));
    return true;
  }
}

class Player {
  constructor(figures, onTick = () => {}) {
    Object.assign(this, { figures, onTick, films: [], time: 0, speed: 1, playing: true, loop: false, seen: false });
    let last = 0;
    const tick = (now) => {
      this.tick(Math.min(now - last, 100) / 1000);
      last = now;
      requestAnimationFrame(tick);
    };
    requestAnimationFrame(tick);
  }

  get length() {
    return Math.max(0, ...this.films.map((film) => film.steps));
  }

  show(films) {
    Object.assign(this, { films, time: 0, playing: true, seen: false, stalled: true });
    this.tick(0);
  }

  toggle() {
    if (!this.playing && this.time >= this.length) this.time = 0;
    this.playing = !this.playing;
  }

  tick(seconds) {
    if (!this.films.length) return;
    if (this.playing && !this.stalled) this.time += seconds * this.speed * STEPS_A_SECOND;
    if (this.time >= this.length && !this.loop) Object.assign(this, { time: this.length, playing: false });
    if (this.time > this.length + (STEPS_A_SECOND * this.speed) / 2) this.time = 0; // half a second on the last frame
    const step = Math.floor(this.time);
    const drawn = this.films.map((film, i) => {
      const [canvas, caption] = this.figures[i].children, ok = film.draw(step, canvas);
      const missing = !film.sheets[Math.floor(Math.min(step, film.steps) / film.sheetSize)];
      if (!ok && (missing || !this.seen)) canvas.getContext("2d").clearRect(0, 0, canvas.width, canvas.height);
      const text = missing ? "Replaying…" : step >= film.steps && !this.loop ? "The end" : "";
      if (caption.textContent !== text) caption.textContent = text;
      return ok;
    });
    this.stalled = drawn.includes(false); // neither film runs ahead of the other
    this.seen ||= !this.stalled;
    this.onTick();
  }
}
