//! A panic through three frames, one with a destructor.

struct Guard;

impl Drop for Guard {
    fn drop(&mut self) {
        cleanup()
    }
}

fn cleanup() {}

fn caught() {}

fn inner() {
    panic!()
}

fn middle() {
    let _guard = Guard;
    inner()
}

fn main() {
    std::panic::set_hook(Box::new(|_| {}));
    if std::panic::catch_unwind(middle).is_err() {
        caught()
    }
}
