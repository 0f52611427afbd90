// A library's loans: records, strings, sorting, closures and some arithmetic.
fn next(state) { (state * 1103515245 + 12345) % 2147483648 }

fn fine(days) {
    switch days / 7 {
        0 | 1 => 0.0,
        2 => 0.5,
        _ => days.to_float() * 0.2,
    }
}

fn digits(n) { if n < 10 { 1 } else { 1 + digits(n / 10) } }

fn lend(days) {
    this.loans += 1;
    this.fines += fine(days);
}

let state = 7;
let books = [];
for number in 0..1500 {
    state = next(state);
    books.push(#{ title: `volume ${state % 977} of shelf ${number % 31}`, loans: 0, fines: 0.0 });
}

let readers = #{};
let turn = 0;
while turn < 30000 {
    state = next(state);
    let reader = "reader" + (state / 64 % 200);
    books[state / 16 % books.len()].lend(state / 128 % 40);
    if reader in readers { readers[reader] += digits(state); } else { readers[reader] = 1; }
    turn += 1;
}

books.sort(|a, b| b.loans - a.loans);
let busy = books.filter(|book| book.loans > 20 && !book.title.ends_with("0"));
let letters = 0;
for book in busy {
    for word in book.title.to_upper().split(" ") {
        for letter in word { if letter >= 'A' { letters += 1; } }
    }
}
let refused = 0;
for count in readers.values() {
    try { if count % 3 == 0 { throw count; } } catch (why) { refused += why; }
}
print(`${busy.len()} ${letters} ${refused} ${books.map(|book| book.loans).reduce(|sum, it| sum + it, 0)}`);
