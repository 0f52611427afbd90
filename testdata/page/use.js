// Uses the page of `restitch diff --html` through its controls, and leaves what it saw in a comment.
{
  const all = (selector) => [...document.querySelectorAll(selector)];
  const texts = (selector) => all(selector).map((it) => it.textContent);
  const click = (target) => target.dispatchEvent(new MouseEvent("click", { bubbles: true }));
  const names = () => texts("#functions td:first-child");
  const sortBy = (title) => click(all("#functions th button").find((it) => it.textContent === title));
  const search = (text) => {
    Object.assign(all("#search")[0], { value: text }).dispatchEvent(new Event("input"));
    return names();
  };
  const open = (text) => {
    search(text);
    click(all("#functions td")[0]);
  };

  const seen = { at_first: names() };
  sortBy("function");
  seen.by_name = names();
  sortBy("function");
  seen.by_name_again = names();
  sortBy("weight");
  seen.by_weight = all("#functions td:nth-child(3)").map((it) => Number(it.title.replaceAll(",", "")));

  seen.demangled_search = search("STEADY<int>");
  seen.mangled_search = search("_Z6");
  seen.vain_search = search("nothing(");
  open("steady");
  seen.opened = texts("#function-name")[0];
  open("onerror");
  seen.images = all("img").length;
  open("score");
  const count = (kind) => all(`#diagram .${kind}`).length;
  seen.score = { blocks: count("block"), clones: count("mark"), arcs: count("arc") };
  click(all("#diagram .block")[0]);
  seen.code = texts("#code [aria-selected=true] pre")[0];

  seen.skipped = texts("#skipped td");
  seen.heat_colours = all("canvas").map((canvas) => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return new Set(new Uint32Array(data.buffer)).size;
  });
  const escaped = JSON.stringify(seen).replaceAll("<", "\\u003c").replaceAll(">", "\\u003e");
  document.body.append(document.createComment(`seen ${escaped}`));
}
