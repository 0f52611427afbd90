
// One function: A's blocks above B's, with taken branches as arcs and a line between counterparts.

const MOST_ARCS = 1500;
const [ARC_HEIGHT, BLOCK_HEIGHT, LINK_HEIGHT, MARGIN, PART_GAP] = [92, 24, 70, 22, 14];
const ROW_TOPS = [ARC_HEIGHT, ARC_HEIGHT + BLOCK_HEIGHT + LINK_HEIGHT];
const MISSING = { nothing: "its blocks", blocks: "its instructions", hot_code: "the instructions that never ran" };
const blockLines = $("#blocks").textContent.split("\n");
// For A and B, the names of the parts and the blocks.
let sides = [];

function openFunction(item) {
  const line = blockLines[item.place];
  const [lines, stored] = line ? JSON.parse(line) : [[], [null, null]];
  sides = stored.map((packed, side) => {
    const [parts, blocks] = packed ?? [[], []];
    // What is not one of the function's own blocks comes with a label in place of an id.
    const unpack = ([id, part, size, count, counterpart, arcs, changes, isMoved, isClone, code], place) => ({
      side, place, part, size, count, counterpart, arcs, changes, isMoved, isClone,
      ...(id.includes(" ") ? { id: "", label: id } : { id, label: `block ${id}` }),
      code: code.map((number) => lines[number]),
    });
    return { parts, blocks: blocks.map(unpack) };
  });
  const both = (values, unit) => {
    const [a, b] = values.map((value) => (value === null ? "\u2013" : full(value)));
    return `${a === b ? a : `${a} \u2192 ${b}`} ${unit}`;
  };
  const facts = [
    item.status,
    both(item.sizes, "bytes"),
    line && !item.skipped && both(sides.map((it) => it.blocks.length || null), "blocks"),
    item.moved && `${full(item.moved)} moved`,
    item.taken.some((count) => count !== null) && both(item.taken, "taken branches"),
    item.skipped && `its blocks cannot be recovered, as ${item.skipped}`,
    !item.skipped && item.share !== "all_code" && `${MISSING[item.share]} did not fit on this page: see restitch diff --function`,
  ];
  $("#function-name").textContent = $("#function-name").title = item.name;
  $("#function-facts").textContent = facts.filter(Boolean).join(" \u00b7 ");
  $("#hot-label").hidden = !item.weight;
  $("#zoom").value = 0;
  chosenBlocks = [];
  drawBlocks();
  listBlocks();

  const blocks = [...sides[1].blocks, ...sides[0].blocks].filter((block) => block.size);
  const telling = blocks.filter((block) => block.changes.length);
  const hottest = (telling.length ? telling : blocks).toSorted((a, b) => b.count - a.count)[0];
  if (hottest) chooseBlock(hottest);
}

function shape(parent, tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return parent.appendChild(made);
}

// Gives the blocks their places, on one scale for both rows, and returns the rows.
function placeBlocks(width) {
  const onlyHot = $("#hot-only").checked && !$("#hot-label").hidden;
  const rows = sides.map(({ blocks }) => blocks.filter((it) => it.size && !(onlyHot && !it.count)));
  const room = (block) => Math.sqrt(block.size + 4);
  const gap = Math.min(PART_GAP, width / 4 / Math.max(...sides.map((it) => it.parts.length)));
  const scales = rows.map((row, side) => {
    const needed = row.reduce((sum, block) => sum + room(block), 0);
    return (width - MARGIN - 2 - gap * Math.max(0, sides[side].parts.length - 1)) / needed;
  });
  const scale = Math.min(...scales, 30 * 2 ** $("#zoom").value);
  for (const { blocks } of sides) for (const block of blocks) block.x = null;
  for (const row of rows) {
    let x = MARGIN;
    row.forEach((block, at) => {
      block.startsPart = block.part !== row[at - 1]?.part;
      if (at && block.startsPart) x += gap;
      Object.assign(block, { x, width: room(block) * scale, drawn: [] });
      x += block.width;
    });
  }
  return rows;
}

function drawBlocks() {
  const holder = $("#diagram");
  const centre = (holder.scrollLeft + holder.clientWidth / 2) / holder.scrollWidth;
  const width = Math.floor(holder.clientWidth * 2 ** $("#zoom").value);
  const rows = placeBlocks(width);
  holder.replaceChildren();
  if (!rows.some((row) => row.length)) return;
  const svg = shape(holder, "svg", { width, height: ROW_TOPS[1] + BLOCK_HEIGHT + ARC_HEIGHT });
  drawLinks(svg, rows[1]);
  drawArcs(svg, rows);
  const greatest = rows.flat().reduce((most, block) => Math.max(most, block.count), 1);
  rows.forEach((row, side) => {
    shape(svg, "text", { class: "name", x: 0, y: ROW_TOPS[side] + 17 }, "AB"[side]);
    for (const block of row) drawBlock(svg, block, greatest);
    drawPartNames(svg, row, width);
  });
  outlineChosen();
  holder.scrollLeft = centre * width - holder.clientWidth / 2;
}

function outlineChosen() {
  for (const box of document.querySelectorAll("#diagram .chosen")) box.classList.remove("chosen");
  for (const block of chosenBlocks) block?.box?.classList.add("chosen");
}

function drawPartNames(svg, row, width) {
  const starts = row.filter((block) => block.startsPart);
  starts.forEach(({ side, part, x }, at) => {
    const { parts } = sides[side];
    const suffix = parts[part].match(/\.(cold|eh|__part|__old)(\.\d+)?$/)?.[0] ?? `part ${part}`;
    const y = side ? ROW_TOPS[1] - 8 : ROW_TOPS[0] + BLOCK_HEIGHT + 15;
    if (part && (starts[at + 1]?.x ?? width) - x > 6 * suffix.length) shape(svg, "text", { x, y }, suffix);
  });
}

const middle = (block) => block.x + block.width / 2;
const counterpartOf = (block) => sides[1 - block.side].blocks[block.counterpart];

function drawLinks(svg, row) {
  const [top, bottom] = [ROW_TOPS[0] + BLOCK_HEIGHT, ROW_TOPS[1]];
  for (const block of row) {
    const old = counterpartOf(block);
    if (!old || old.x === null) continue;
    const [from, to, half] = [middle(old), middle(block), (top + bottom) / 2];
    const link = shape(svg, "path", {
      class: block.isClone ? "link clone" : "link",
      d: `M${from} ${top}C${from} ${half} ${to} ${half} ${to} ${bottom}`,
      "stroke-width": Math.min(1, block.width / 3),
    });
    old.drawn.push(link);
    block.drawn.push(link);
  }
}

function drawArcs(svg, rows) {
  const arcs = rows.map((row, side) =>
    row
      .flatMap((from) => from.arcs.map(([to, count]) => ({ from, to: sides[side].blocks[to], count })))
      .filter(({ to }) => to.x !== null)
      .sort((a, b) => b.count - a.count)
      .slice(0, MOST_ARCS),
  );
  const greatest = Math.max(1, ...arcs.map((all) => all[0]?.count ?? 0));
  for (const { from, to, count } of arcs.flat().reverse()) {
    const [start, end] = [from.x + 0.8 * from.width, to.x + 0.2 * to.width];
    const base = from.side ? ROW_TOPS[1] + BLOCK_HEIGHT : ROW_TOPS[0];
    const height = 8 + (ARC_HEIGHT - 14) * Math.sqrt(Math.abs(end - start) / svg.width.baseVal.value);
    const bend = base + (from.side ? 1 : -1) * (4 / 3) * height;
    const arc = shape(svg, "path", {
      class: to.place > from.place ? "arc" : "arc backward",
      d: `M${start} ${base}C${start} ${bend} ${end} ${bend} ${end} ${base}`,
      "stroke-width": count === null ? 1 : 0.3 + 5 * Math.sqrt(count / greatest),
    });
    from.drawn.push(arc);
    to.drawn.push(arc);
  }
}

function drawBlock(svg, block, greatest) {
  const [x, y, share] = [block.x, ROW_TOPS[block.side], heatShare(block.count, greatest)];
  const width = block.width > 4 ? block.width - 1 : block.width;
  const fill = block.count ? heatColour(share) : "var(--cold)";
  const box = shape(svg, "rect", { class: "block", x, y, width, height: BLOCK_HEIGHT, rx: width > 8 ? 2 : 0 });
  box.style.fill = fill;
  if (block.isClone) shape(svg, "rect", { class: "mark", x, y: y + (block.side ? -5 : BLOCK_HEIGHT + 1), width, height: 4 });
  if (block.isMoved) shape(svg, "rect", { class: "moved", x, y: y + BLOCK_HEIGHT + 1, width: Math.max(width, 1), height: 3 });
  if (block.id && width > 6 * block.id.length + 2) {
    const tone = !block.count ? "cold" : share > 0.55 ? "light" : "";
    shape(svg, "text", { class: `id ${tone}`, x: x + width / 2, y: y + 16 }, block.id);
  }
  block.box = box;
  block.drawn.push(box);
  const light = (isOn) => {
    svg.classList.toggle("focused", isOn);
    const others = sides[1 - block.side].blocks.filter((it) => it.x !== null);
    const related = others.filter((it) => it.counterpart === block.place || it.place === block.counterpart);
    for (const it of [block, ...related].flatMap((it) => it.drawn)) it.classList.toggle("lit", isOn);
  };
  box.onmouseenter = () => light(true);
  box.onmousemove = (event) => showTip(event, [describeBlock(block), ...takenFrom(block)].join("\n"));
  box.onmouseleave = (event) => {
    light(false);
    showTip(event, "");
  };
  box.onclick = () => chooseBlock(block);
}

function describeBlock({ label, size, count, isMoved, isClone, changes }) {
  const notes = [isMoved && "moved", isClone && "clone", `${size} bytes`, count !== null && `count ${full(count)}`, ...changes];
  return `${label}: ${notes.filter(Boolean).join(", ")}`;
}

function takenFrom({ side, arcs }) {
  const likeliest = arcs.toSorted((a, b) => b[1] - a[1]).slice(0, 5);
  return likeliest.map(([to, count]) => `jumps to ${sides[side].blocks[to].label}${count ? `: ${full(count)}` : ""}`);
}
