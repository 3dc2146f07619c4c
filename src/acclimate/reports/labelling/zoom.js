// The photo in its frame: a click, the wheel or two fingers zoom, and dragging moves it.

class Zoom {
  #factor = 1; // 1 fits the frame
  #centre = {x: 0.5, y: 0.5}; // the point in the middle of the frame, as shares of the photo's sides
  #pointers = new Map();
  #travelled = 0;

  constructor(frame, photo) {
    this.frame = frame;
    this.photo = photo;
    photo.onload = () => this.#draw();
    new ResizeObserver(() => this.#draw()).observe(frame);
    frame.onpointerdown = event => this.#press(event);
    frame.onpointermove = event => this.#move(event);
    frame.onpointerup = event => this.#release(event);
    frame.onpointercancel = event => this.#pointers.delete(event.pointerId);
    frame.onwheel = event => {
      event.preventDefault();
      this.by(Math.exp(-event.deltaY / 300), this.#point(event));
    };
  }

  show(url) {
    this.#factor = 1;
    // A browser goes on showing the last photo while it decodes the next.
    this.photo.removeAttribute("src");
    this.photo.src = url;
  }

  /** `point` stays where it is. It is in pixels from the middle of the frame. */
  by(ratio, point = {x: 0, y: 0}) {
    this.#shift(-point.x, -point.y);
    const most = Math.max(4, 8 / this.#fit);
    this.#factor = Math.min(Math.max(this.#factor * ratio, 1), most);
    this.#shift(point.x, point.y);
    this.#draw();
  }

  get #fit() {
    const {naturalWidth, naturalHeight} = this.photo;
    // A tiny image is harder to recognise when it fills the screen.
    const largest = Math.max(2, 384 / Math.max(naturalWidth, naturalHeight));
    return Math.min(this.frame.clientWidth / naturalWidth, this.frame.clientHeight / naturalHeight, largest);
  }

  get #size() {
    const scale = this.#fit * this.#factor;
    return {width: this.photo.naturalWidth * scale, height: this.photo.naturalHeight * scale};
  }

  #point(event) {
    const box = this.frame.getBoundingClientRect();
    return {x: event.clientX - box.x - box.width / 2, y: event.clientY - box.y - box.height / 2};
  }

  #shift(right, down) {
    const {width, height} = this.#size;
    if (width) this.#centre = {x: this.#centre.x - right / width, y: this.#centre.y - down / height};
  }

  #press(event) {
    if (event.button) return;
    this.frame.setPointerCapture(event.pointerId);
    this.#pointers.set(event.pointerId, this.#point(event));
    this.#travelled = this.#pointers.size > 1 ? Infinity : 0;
  }

  #move(event) {
    const from = this.#pointers.get(event.pointerId);
    if (!from) return;
    const to = this.#point(event);
    const distance = (a, b) => Math.hypot(a.x - b.x, a.y - b.y);
    const other = [...this.#pointers.values()].find(point => point !== from);
    this.#pointers.set(event.pointerId, to);
    this.#travelled += distance(from, to);
    if (other) return this.by(distance(to, other) / Math.max(distance(from, other), 1), other);
    this.#shift(to.x - from.x, to.y - from.y);
    this.#draw();
  }

  #release(event) {
    if (!this.#pointers.delete(event.pointerId) || this.#travelled > 6) return;
    this.by(this.#factor > 1 ? 0 : Math.max(2, 1 / this.#fit), this.#point(event));
  }

  #draw() {
    const {width, height} = this.#size;
    if (!width) return;
    const {clientWidth, clientHeight} = this.frame;
    const inside = (centre, visible) => {
      const margin = Math.min(visible, 1) / 2;
      return Math.min(Math.max(centre, margin), 1 - margin);
    };
    this.#centre = {x: inside(this.#centre.x, clientWidth / width), y: inside(this.#centre.y, clientHeight / height)};
    Object.assign(this.photo.style, {
      width: `${width}px`,
      left: `${clientWidth / 2 - this.#centre.x * width}px`,
      top: `${clientHeight / 2 - this.#centre.y * height}px`,
    });
    this.frame.classList.toggle("zoomed", this.#factor > 1);
    this.photo.classList.toggle("coarse", this.#factor > 1 && width > 4 * this.photo.naturalWidth);
  }
}
