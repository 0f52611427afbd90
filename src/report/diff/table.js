
// The table of functions.

const LISTED_ONLY = `This page lists the functions that differ${data.has_profile ? " or ran" : ""}; restitch diff --function shows any other.`;
const CODE = { all_code: "all", hot_code: "hot", blocks: "none", nothing: "none" };
const columns = [
  { title: "function", value: (it) => it.name, isText: true },
  { title: "status", value: (it) => it.status, isText: true },
  ...(data.has_profile
    ? [
        { title: "weight", hint: "the sum of its block counts", value: (it) => it.weight },
        { title: "taken A", hint: "taken branches in A", value: (it) => it.taken[0] },
        { title: "\u0394 taken", hint: "taken branches in B, less those in A", value: (it) => it.change, isChange: true },
      ]
    : [
        { title: "bytes A", value: (it) => it.sizes[0] },
        { title: "bytes B", value: (it) => it.sizes[1] },
      ]),
  { title: "moved", hint: "blocks that are new or follow another block than in A", value: (it) => it.moved },
  { title: "clones", hint: "cloned blocks in B", value: (it) => it.clones[1] },
  { title: "code", hint: "its instructions on this page: all, those that ran, or none", value: (it) => CODE[it.share], isText: true },
];

// Rows are made as the table is scrolled, so that its length costs nothing.
const ROWS_AT_A_TIME = 200;
const table = { sorted: functions, shown: [], chosen: null };

function cell(column, item) {
  const value = column.value(item);
  if (column.isText) return Object.assign(element("td", "", value), { title: value });
  if (value === null) return element("td", "number muted", "\u2013");
  const [verdict, sign] = !column.isChange || !value ? ["", ""] : value < 0 ? ["better", "\u2212"] : ["worse", "\u25b2 +"];
  const made = element("td", `number ${verdict}`, sign + short(Math.abs(value)));
  return Object.assign(made, { title: verdict ? `${full(value)}, ${verdict}` : full(value) });
}

function addRows() {
  const body = $("#functions tbody");
  for (const item of table.shown.slice(body.rows.length, body.rows.length + ROWS_AT_A_TIME)) {
    const row = element("tr", "", ...columns.map((column) => cell(column, item)));
    Object.assign(row, { id: `function-${item.place}`, item, ariaSelected: item === table.chosen });
    row.onclick = () => choose(item);
    body.append(row);
  }
}

// The function with just this name: as a symbol, or demangled with or without its parameters.
function named(name, items) {
  const tests = [(it) => it.symbol === name || it.name === name, (it) => it.name.startsWith(`${name}(`)];
  return name ? tests.map((test) => items.find(test)).find(Boolean) : undefined;
}

function filterRows() {
  const words = $("#search").value.toLowerCase().split(/\s+/).filter(Boolean);
  table.shown = table.sorted.filter((item) => {
    if (words.length) item.text ??= `${item.name} ${item.symbol}`.toLowerCase();
    return words.every((word) => item.status === word || item.text.includes(word));
  });
  const exact = named($("#search").value.trim(), table.shown);
  if (exact) table.shown = [exact, ...table.shown.filter((item) => item !== exact)];
  $("#no-match").hidden = table.shown.length > 0 || !words.length;
  $("#no-match").textContent = `No name or status here matches ${words.join(" ")}. ${LISTED_ONLY}`;
  $("#matches").textContent = `${full(table.shown.length)} of ${full(functions.length)}`;
  $("#functions tbody").replaceChildren();
  $("#scroller").scrollTop = 0;
  addRows();
}

function sortRows(column, heading) {
  const ascends = heading.ariaSort ? heading.ariaSort === "descending" : column.isText || column.isChange;
  for (const other of heading.parentNode.children) other.ariaSort = null;
  heading.ariaSort = ascends ? "ascending" : "descending";
  table.sorted = functions.toSorted((first, second) => {
    const [a, b] = [column.value(first), column.value(second)];
    if (a === null || b === null) return (a === null) - (b === null);
    return ((a > b) - (a < b)) * (ascends ? 1 : -1);
  });
  filterRows();
}

function markRow(item) {
  table.chosen = item;
  for (const row of $("#functions tbody").rows) row.ariaSelected = row.item === item;
  $("#functions").setAttribute("aria-activedescendant", item ? `function-${item.place}` : "");
}

// Where a key leads in a list, or undefined if it is not for that.
function stepped(key, at, length) {
  const to = { ArrowDown: at + 1, ArrowUp: at - 1, PageDown: at + 10, PageUp: at - 10, Home: 0, End: length - 1 }[key];
  return to === undefined ? to : Math.max(0, Math.min(to, length - 1));
}

function pressInTable(event) {
  if (event.target !== event.currentTarget || event.altKey || !table.shown.length) return;
  const to = stepped(event.key, table.shown.indexOf(table.chosen), table.shown.length);
  if (to !== undefined) {
    const { rows } = $("#functions tbody");
    while (rows.length <= to) addRows();
    choose(table.shown[to], { isStep: true });
    rows[to].scrollIntoView({ block: "nearest" });
  } else if (event.key === "Enter") {
    revealDetail();
    listings[1].focus({ preventScroll: true });
  } else {
    return;
  }
  event.preventDefault();
}

function showTable() {
  for (const column of columns) {
    const heading = element("th", column.isText ? "" : "number", element("button", "", column.title));
    heading.title = column.hint ?? "";
    heading.onclick = () => sortRows(column, heading);
    $("#functions thead tr").append(heading);
  }
  $("#search").oninput = filterRows;
  $("#search").onkeydown = ({ key }) => {
    if (key === "Enter" && table.shown.length) choose(table.shown[0]);
  };
  $("#scroller").onscroll = ({ target }) => {
    if (target.scrollTop + 2 * target.clientHeight > target.scrollHeight) addRows();
  };
  $("#functions").onkeydown = pressInTable;
  filterRows();
}
