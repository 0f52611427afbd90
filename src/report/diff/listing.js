
// One function's instructions: each side in its own order, with the chosen block beside its counterpart.

const listings = [...document.querySelectorAll(".listing")];
const TARGET = /<((?:block|jump to block|callee of block) [^>+]+)[^>]*>/;
const MOST_INDIRECT_TARGETS = 8;
// For A and B.
let chosenBlocks = [];

function listBlocks() {
  sides.forEach(({ parts, blocks }, side) => {
    const labelled = new Map(blocks.map((block) => [block.label, block]));
    const entries = document.createDocumentFragment();
    blocks.forEach((block, at) => {
      if (block.part !== blocks[at - 1]?.part) entries.append(sized(element("div", "part", parts[block.part]), 1));
      entries.append(listBlock(block, labelled));
    });
    listings[side].replaceChildren(entries);
  });
  $("#code").hidden = $("#code-help").hidden = !sides.some(({ blocks }) => blocks.length);
}

// An entry out of view is not laid out, so its height must be known.
function sized(entry, lines) {
  entry.style.setProperty("--lines", lines);
  return entry;
}

function listBlock(block, labelled) {
  const link = (target, text) => Object.assign(element("a", "", text), { block: target });
  const other = new Set(counterpartOf(block)?.code.length ? counterpartOf(block).code : block.code);
  const named = new Set();
  const lines = block.code.map((line) => {
    const found = line.match(TARGET);
    const target = labelled.get(found?.[1]);
    named.add(target);
    const pieces = target
      ? [line.slice(0, found.index), link(target, found[0]), line.slice(found.index + found[0].length)]
      : [line];
    return other.has(line) ? pieces : [element("mark", "", ...pieces)];
  });
  // A jump through a table names no target, and neither does a block without its instructions.
  const rest = block.arcs.map(([to, count]) => [sides[block.side].blocks[to], count]).filter(([to]) => !named.has(to));
  rest.sort((a, b) => b[1] - a[1]);
  for (const [to, count] of rest.slice(0, MOST_INDIRECT_TARGETS)) {
    lines.push(["\u2192 ", link(to, to.label), count ? `: ${full(count)}` : ""]);
  }
  if (rest.length > MOST_INDIRECT_TARGETS) lines.push([`\u2192 and ${rest.length - MOST_INDIRECT_TARGETS} more`]);

  const code = element("pre", "");
  for (const pieces of lines) code.append(...pieces, "\n");
  block.entry = sized(element("div", "", element("span", "muted", describeBlock(block)), code), lines.length + 1);
  return Object.assign(block.entry, { block, id: `block-${block.side}-${block.place}`, role: "option" });
}

// `stays` leaves its own listing where it is.
function chooseBlock(chosen, { stays = false } = {}) {
  for (const block of chosenBlocks) if (block) block.entry.ariaSelected = null;
  chosenBlocks = chosen.side ? [counterpartOf(chosen), chosen] : [chosen, counterpartOf(chosen)];
  const above = stays ? Math.max(0, chosen.entry.offsetTop - listings[chosen.side].scrollTop) : 48;
  chosenBlocks.forEach((block, side) => {
    listings[side].setAttribute("aria-activedescendant", block?.entry.id ?? "");
    if (!block) return;
    block.entry.ariaSelected = true;
    if (!stays || block !== chosen) listings[side].scrollTop = block.entry.offsetTop - above;
  });
  outlineChosen();
}

// Back returns to the branch.
function follow(from, to) {
  const state = (block) => ({ place: table.chosen.place, block: [block.side, block.place] });
  history.replaceState(state(from), "");
  history.pushState(state(to), "", `#${encodeURIComponent(table.chosen.symbol)}`);
  chooseBlock(to);
}

function listenToListings() {
  listings.forEach((listing, side) => {
    listing.onclick = ({ target }) => {
      const [from, to] = [target.closest("[role=option]")?.block, target.closest("a")?.block];
      if (to) follow(from, to);
      else if (from) chooseBlock(from, { stays: true });
    };
    listing.onkeydown = (event) => {
      const [{ blocks }, from] = [sides[side], chosenBlocks[side]];
      const next = blocks[stepped(event.key, from?.place ?? -1, blocks.length)];
      const target = event.key === "Enter" && [...(from?.entry.querySelectorAll("a") ?? [])].at(-1)?.block;
      if (event.altKey || !(next || target)) return;
      event.preventDefault();
      if (target) follow(from, target);
      else chooseBlock(next);
    };
  });
}
