//! Runs the Rhai script that its argument names.

fn main() -> Result<(), Box<rhai::EvalAltResult>> {
    let mut engine = rhai::Engine::new();
    engine.set_max_call_levels(200).set_max_expr_depths(0, 0);
    engine.run_file(std::env::args().nth(1).expect("a script").into())
}
