//! Seeded random assembly: callees with frames of many shapes, and a caller for each.

use fastrand::Rng;

/// A register's names for 64, 32, 16 and 8 bits.
type Register = [&'static str; 4];

const SCRATCH: [Register; 8] = [
    ["rax", "eax", "ax", "al"],
    ["rcx", "ecx", "cx", "cl"],
    ["rdx", "edx", "dx", "dl"],
    ["rsi", "esi", "si", "sil"],
    ["r8", "r8d", "r8w", "r8b"],
    ["r9", "r9d", "r9w", "r9b"],
    ["r10", "r10d", "r10w", "r10b"],
    ["r11", "r11d", "r11w", "r11b"],
];
const SAVED: [Register; 6] = [
    ["rbp", "ebp", "bp", "bpl"],
    ["rbx", "ebx", "bx", "bl"],
    ["r12", "r12d", "r12w", "r12b"],
    ["r13", "r13d", "r13w", "r13b"],
    ["r14", "r14d", "r14w", "r14b"],
    ["r15", "r15d", "r15w", "r15b"],
];

/// What `testdata/inputs/random_frames.c` needs.
pub fn program(seed: u64, functions: usize) -> String {
    let mut writer = Writer {
        rng: Rng::with_seed(seed),
        lines: Vec::new(),
        saved: Vec::new(),
        pointer: "rdi",
    };
    writer.add(".text\n.globl callers\n.hidden callers");
    writer.begin("outside");
    writer.add("rolq $7, seen(%rip)\nret");
    writer.end("outside");
    for number in 0..functions {
        writer.callee(number);
        writer.caller(number);
    }
    writer.add(".section .data.rel.ro\n.p2align 3\ncallers:");
    (0..functions).for_each(|number| writer.add(format!(".quad caller{number}")));
    writer.add(".quad 0\n.section .note.GNU-stack, \"\", @progbits\n");
    writer.lines.join("\n")
}

struct Writer {
    rng: Rng,
    lines: Vec<String>,
    /// The saved registers that hold numbers of the callee's.
    saved: Vec<Register>,
    /// Where the callee has the address of `words`.
    pointer: &'static str,
}

impl Writer {
    fn add(&mut self, text: impl Into<String>) {
        self.lines.push(text.into());
    }

    fn begin(&mut self, name: &str) {
        self.add(format!(
            ".p2align 4\n.type {name}, @function\n{name}:\n.cfi_startproc"
        ));
    }

    fn end(&mut self, name: &str) {
        self.add(format!(".cfi_endproc\n.size {name}, . - {name}"));
    }

    fn moving_stack(&mut self, instruction: &str, bytes: i32) {
        self.add(format!("{instruction}\n.cfi_adjust_cfa_offset {bytes}"));
    }

    /// Pushes some callee-saved registers in any order, and returns them.
    fn save(&mut self) -> Vec<Register> {
        let mut saved = SAVED.to_vec();
        self.rng.shuffle(&mut saved);
        saved.truncate(self.rng.usize(..=SAVED.len()));
        for [name, ..] in &saved {
            self.moving_stack(&format!("push %{name}"), 8);
            self.add(format!(".cfi_rel_offset %{name}, 0"));
        }
        saved
    }

    fn restore(&mut self, saved: &[Register]) {
        // Compilers leave the rules of popped registers in force.
        let is_exact = self.rng.bool();
        for [name, ..] in saved.iter().rev() {
            self.moving_stack(&format!("pop %{name}"), -8);
            if is_exact {
                self.add(format!(".cfi_restore %{name}"));
            }
        }
    }

    fn caller(&mut self, number: usize) {
        let name = format!("caller{number}");
        self.begin(&name);
        let saved = self.save();
        let registers = Vec::from_iter(SCRATCH.iter().chain(&saved).map(|it| it[0]).zip(0..));
        for (register, at) in &registers {
            self.add(format!("mov before+8*{at}(%rip), %{register}"));
        }
        for _ in 0..self.rng.u8(1..=2) {
            self.add(format!("lea words(%rip), %rdi\ncall callee{number}"));
        }
        if self.rng.u8(..4) == 0 {
            self.add("setc %r10b");
        }
        for (register, at) in &registers {
            self.add(format!("mov %{register}, after+8*{at}(%rip)"));
        }
        self.restore(&saved);
        self.add("ret");
        self.end(&name);
    }

    fn callee(&mut self, number: usize) {
        let (name, blocks) = (format!("callee{number}"), self.rng.usize(1..7));
        let label = |block: usize| format!(".L{number}_{block}");
        (self.saved, self.pointer) = (Vec::new(), "rdi");
        self.begin(&name);
        if self.rng.u8(..4) == 0 {
            self.add("endbr64");
        }
        let leaves_early = self.rng.u8(..4) == 0;
        if leaves_early {
            self.branch(&format!(".L{number}_early"));
        }
        // Flags may live across the saves, and across the restores.
        self.add("cmp %rsi, %rdx");
        let pushed = self.save();
        if self.rng.u8(..4) == 0 {
            self.add("adc %rcx, %rax");
        }
        let frame_pointer = self.fill(&pushed);
        let (opening, closing, bytes) = self
            .rng
            .choice([
                ("nop", "nop", 0),
                ("push %rax", "pop %rcx", 8),
                ("push %rax", "pop %rax", 8),
                ("push %rax", "add $8, %rsp", 8),
                ("sub $8, %rsp", "add $8, %rsp", 8),
                ("sub $200, %rsp", "add $200, %rsp", 200),
            ])
            .unwrap();
        self.moving_stack(opening, bytes);
        for block in 0..blocks {
            self.add(format!("{}:", label(block)));
            self.work();
            if self.rng.u8(..3) == 0 {
                self.branch(&format!("{}_rare", label(block)));
            }
            self.add(format!("{}_back:", label(block)));
            if self.rng.u8(..8) == 0 {
                self.add("and $3, %r11d\n1: add %r11, %rax\ndec %r11d\njns 1b");
            }
            let to = self.rng.usize(block + 1..=blocks);
            if to > block + 1 {
                self.branch(&label(to));
            }
        }
        self.add(format!(
            "{}:\ncmp %r8, %r9\n.cfi_remember_state",
            label(blocks)
        ));
        self.moving_stack(closing, -bytes);
        self.restore(&pushed);
        if !closing.starts_with("add") && self.rng.u8(..4) == 0 {
            self.add("setb %dl");
        }
        self.add(format!(".L{number}_early:\n.cfi_remember_state"));
        pushed
            .iter()
            .for_each(|it| self.add(format!(".cfi_restore %{}", it[0])));
        self.add("ret\n.cfi_restore_state\n.cfi_restore_state");
        for block in 0..blocks {
            let rare = format!("{}_rare", label(block));
            if self
                .lines
                .iter()
                .rev()
                .take(400)
                .any(|it| it.ends_with(&rare))
            {
                self.add(format!("{rare}:"));
                self.show_frame(frame_pointer, opening.starts_with("push"));
                self.add(format!("jmp {}_back", label(block)));
            }
        }
        self.end(&name);
    }

    /// Gives each pushed register a value. Returns the one that points into the frame.
    fn fill(&mut self, pushed: &[Register]) -> Option<&'static str> {
        let mut frame_pointer = None;
        for &register in pushed {
            let ([to, _, _, _], from, width) = (register, self.any(), self.rng.usize(..2));
            match self.rng.u8(..6) {
                0..3 if to == "rbp" => {
                    self.add("mov %rsp, %rbp");
                    frame_pointer = Some(to);
                }
                0 if self.pointer == "rdi" => {
                    self.add(format!("mov %rdi, %{to}"));
                    self.pointer = to;
                }
                _ => {
                    self.add(format!("mov %{}, %{}", from[width], register[width]));
                    self.saved.push(register);
                }
            }
        }
        frame_pointer
    }

    /// Makes all that a side exit must rebuild count for the result.
    fn show_frame(&mut self, frame_pointer: Option<&str>, has_word: bool) {
        self.add("call outside");
        for [name, ..] in self.saved.clone() {
            self.add(format!("add %{name}, seen(%rip)\nrolq $5, seen(%rip)"));
        }
        if let Some(name) = frame_pointer {
            self.add(format!("add %{name}, seen(%rip)\nsub %rsp, seen(%rip)"));
        }
        if has_word {
            self.add("add (%rsp), %r10");
        }
        self.add(format!("add 8(%{}), %r9", self.pointer));
    }

    /// Taken seldom, half the time or mostly.
    fn branch(&mut self, to: &str) {
        let (register, mask) = (self.any()[3], self.rng.choice([1, 7, 63]).unwrap());
        let jump = self.rng.choice(["jz", "jz", "jz", "jnz"]).unwrap();
        self.add(format!("test ${mask}, %{register}\n{jump} {to}"));
    }

    fn any(&mut self) -> Register {
        let saved = self.rng.choice(&self.saved).filter(|_| self.rng.bool());
        *saved.or(self.rng.choice(&SCRATCH)).unwrap()
    }

    fn work(&mut self) {
        for _ in 0..self.rng.u8(1..4) {
            let (from, other, width) = (self.any(), self.any(), self.rng.usize(..4));
            // Mostly, saved registers are only read.
            let to = match self.rng.u8(..4) {
                0 => self.any(),
                _ => self.rng.choice(SCRATCH).unwrap(),
            };
            let (word, wide) = (
                format!("{}(%{})", 8 * self.rng.u8(..16), self.pointer),
                width % 2,
            );
            let has_rbx = self.saved.contains(&SAVED[1]);
            let instruction = match self.rng.u8(..16) {
                0..3 => format!("mov %{}, %{}", from[width], to[width]),
                3..6 => format!("add %{}, %{}", from[width], to[width]),
                6 => format!("lea 5(%{}, %{}, 2), %{}", from[wide], other[wide], to[0]),
                7 => format!("xor {word}, %{}", to[width]),
                8 => format!("mov %{}, {word}", from[width]),
                9 => format!(
                    "cmp %{}, %{}\ncmovl %{}, %{}",
                    from[0], other[0], from[wide], to[wide]
                ),
                10 => format!("movzbl %{}, %{}", from[3], to[1]),
                11 => format!("mul %{}", from[wide]),
                12 => format!("xchg %{}, %{}", from[wide], to[wide]),
                13 if has_rbx => "add %bh, %al".into(),
                14 => format!("add %{}, seen(%rip)", from[width]),
                _ => format!(
                    "movq %{}, %xmm1\nmovq %xmm1, %{}\nrol %cl, %{1}",
                    from[0], to[0]
                ),
            };
            self.add(instruction);
        }
    }
}
