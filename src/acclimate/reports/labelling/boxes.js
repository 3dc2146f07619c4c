// A detector's page: a photo at a time, with a question about each of its disputed boxes.

const ASKED = "#ffe600";
const SETTLED = "#00b7ff";
const SURROUNDINGS = 3; // the sides of a close-up, as multiples of its box's
const LEAST_VIEW = 0.15; // and as shares of the photo's

const boxesOf = photo => positions.filter(position => job.images[position].photo === photo);

/** A data URL of the photo at `url` with the boxes of one question: whole, or as a close-up. */
function withBoxes(position, url, close) {
  const {photo, box, settled} = job.images[position];
  const [width, height] = job.photos[photo].size;
  const rectangle = ([left, top, right, bottom], colour, stroke) =>
    `<rect x="${left * width}" y="${top * height}" width="${(right - left) * width}" height="${(bottom - top) * height}"
      fill="none" stroke="${colour}" stroke-width="${stroke}" vector-effect="non-scaling-stroke"/>`;
  const span = (start, end) => {
    const side = close ? Math.min(1, Math.max(LEAST_VIEW, SURROUNDINGS * (end - start))) : 1;
    return [Math.min(Math.max((start + end - side) / 2, 0), 1 - side), side];
  };
  const [[x, wide], [y, high]] = [span(box[0], box[2]), span(box[1], box[3])];
  const scale = Math.max(1, 480 / Math.max(wide * width, high * height));
  const svg = `<svg xmlns="http://www.w3.org/2000/svg" width="${scale * wide * width}" height="${scale * high * height}"
    viewBox="${x * width} ${y * height} ${wide * width} ${high * height}">
    <image href="${url}" width="${width}" height="${height}" preserveAspectRatio="none"/>
    ${settled.map(other => rectangle(other, SETTLED, 2)).join("")}
    ${rectangle(box, "#000", 5)}${rectangle(box, ASKED, 3)}</svg>`;
  return `data:image/svg+xml,${encodeURIComponent(svg)}`;
}

class BoxForm extends KeyForm {
  keys = ["y", "n"];

  constructor(record) {
    super(record);
    get("choices").querySelectorAll("kbd").forEach((key, position) => (key.textContent = this.keys[position]));
    get("asking").hidden = false;
  }

  show(values, position) {
    super.show(values);
    const {photo, thing, settled} = job.images[position];
    const boxes = boxesOf(photo);
    get("place").textContent = `Photo ${photo + 1} of ${job.photos.length}`;
    get("close-up").src = withBoxes(position, get(`photo-${photo}`).textContent, true);
    get("question").textContent = `Box ${boxes.indexOf(position) + 1} of ${boxes.length}: does the yellow box mark one '${thing}'?`;
    get("taken").hidden = !settled.length;
    const chip = (other, number) => {
      const answer = labelAt(other);
      const button = element("button", {onclick: () => show(other)}, `${number + 1}${answer && ": "}${answer}`);
      button.setAttribute("aria-pressed", other === position);
      return button;
    };
    get("boxes").replaceChildren(...boxes.map(chip));
  }
}
