// Works in the page of testdata/page/work.s as a user would, and leaves what it saw in a comment.
(async () => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const one = (selector) => document.querySelector(selector);
  const shown = (selector) => (one(selector).checkVisibility() ? one(selector).textContent : null);
  const press = (target, key) => target.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
  const type = (value) => Object.assign(one("#search"), { value }).dispatchEvent(new Event("input"));
  const row = (name) => all("#functions tbody tr").find((it) => it.cells[0].textContent === name);
  const column = (title) => {
    const at = all("#functions th").findIndex((it) => it.textContent === title);
    return Object.fromEntries(all("#functions tbody tr").map(({ cells }) => [cells[0].textContent, cells[at].textContent]));
  };
  const travel = (go) => new Promise((done) => (addEventListener("popstate", done, { once: true }), go()));
  const opened = () => shown("#function-name");
  const chosen = () => all(".listing [aria-selected=true] > span").map((it) => it.textContent.split(":")[0]);
  const seen = { code: column("code"), changes: column("\u0394 taken") };

  seen.verdict = one(".figure b").textContent;
  seen.name_width = row("worse").cells[0].clientWidth;
  seen.tab_stops = all("#functions, #functions tbody *, .listing, .listing *").filter((it) => it.hasAttribute("tabindex") && it.tabIndex >= 0).length;

  row("worse").click();
  const { top } = one("#diagram").getBoundingClientRect();
  seen.in_view = top >= 0 && top + 100 < innerHeight;
  seen.moved = {
    marks: all("#diagram .moved").length,
    column: column("moved").worse,
    legend: shown("#detail .legend").includes("moved"),
  };
  seen.listings = all(".listing").map((it) => [...it.querySelectorAll("pre")].map((pre) => pre.textContent.replace(/ +/g, " ")).join(""));
  const listing = all(".listing")[1];
  listing.querySelector("a").click();
  seen.followed = chosen();
  await travel(() => history.back());
  seen.back_to_block = chosen();
  press(listing, "ArrowDown");
  seen.stepped = chosen();
  press(listing, "Home");
  press(listing, "Enter");
  seen.entered = chosen();

  row("peak").click();
  row("spread").click();
  await travel(() => history.back());
  seen.back = opened();
  press(one("#functions"), "Home");
  press(one("#functions"), "ArrowDown");
  seen.second_row = [opened(), all("#functions tbody tr")[1].cells[0].textContent];
  await travel(() => (location.hash = "#_start"));
  seen.unlisted = [opened(), shown("#absent")];

  type("peak");
  press(one("#search"), "Enter");
  seen.exact = opened();
  type("_start");
  seen.no_match = shown("#no-match");
  type("");

  // The first cell with any heat is the one that three functions share.
  const canvas = one("canvas");
  const box = canvas.getBoundingClientRect();
  const size = box.width / 128;
  for (let cell = 0; cell < 128 && !seen.cell_owner; cell++) {
    canvas.dispatchEvent(new MouseEvent("mousemove", { clientX: box.left + (cell + 0.5) * size, clientY: box.top + size / 2 }));
    seen.cell_owner = shown("#tip")?.match(/^(.*)\n/)?.[1];
  }
  const escaped = JSON.stringify(seen).replaceAll("<", "\\u003c").replaceAll(">", "\\u003e");
  document.body.append(document.createComment(`seen ${escaped}`));
})();
