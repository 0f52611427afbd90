// A maze's shortest paths, a count of queens, and a word ladder's neighbours.
fn queens(size, row, columns, rising, falling) {
    if row == size { return 1; }
    let ways = 0;
    for column in 0..size {
        let bit = 1 << column;
        if ((columns | rising | falling) & bit) == 0 {
            ways += queens(size, row + 1, columns | bit, (rising | bit) << 1, (falling | bit) >> 1);
        }
    }
    ways
}

const SIDE = 110;
let cells = [];
for at in 0..SIDE * SIDE {
    cells.push(#{ wall: at * 7919 % 13 == 0 && at > 0, distance: -1 });
}
cells[0].distance = 0;
let queue = [0];
let done = 0;
while done < queue.len() {
    let at = queue[done];
    done += 1;
    for step in [1, -1, SIDE, -SIDE] {
        let to = at + step;
        if to >= 0 && to < SIDE * SIDE && !cells[to].wall && cells[to].distance < 0 {
            cells[to].distance = cells[at].distance + 1;
            queue.push(to);
        }
    }
}

let patterns = #{};
for number in 0..9000 {
    let word = (number * 7907 % 65536).to_hex();
    for place in 0..word.len() {
        let pattern = word.sub_string(0, place) + "_" + word.sub_string(place + 1);
        patterns[pattern] = (patterns[pattern] ?? 0) + 1;
    }
}
print(`${queens(8, 0, 0, 0, 0)} ${cells[-1].distance} ${patterns.values().filter(|it| it > 2).len()}`);
