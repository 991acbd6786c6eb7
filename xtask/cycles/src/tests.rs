//! Small crates, and what is found in them.

use std::fs;

use crate::{graph, parse};

/// The report on a crate of these files, the first of which is its root.
fn report_on(files: &[(&str, &str)]) -> String {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let file = folder.path().join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, text).unwrap();
    }
    let modules = parse::modules(&folder.path().join(files[0].0)).unwrap();
    Vec::from_iter(graph::cycles(&modules).iter().map(ToString::to_string)).join("\n")
}

fn report(text: &str) -> String {
    report_on(&[("lib.rs", text)])
}

const A_AND_B: &str = "a cycle between a, b\n  a uses b::B\n  b uses a::A";

#[test]
fn a_cycle_is_found_however_its_paths_are_written() {
    for a in [
        "use crate::b::B;",
        "use super::{b::{self, B as Other}};",
        "use crate::b as other; fn f(_: other::B) {}",
        "fn f() { use crate::b::B; }",
        "fn f() { self::super::b::B::new(); }",
        "fn f(_: Vec<crate::Exported>) {}",
        "use crate::b::*; fn f(_: B) {}",
        "use super::*; fn f(_: Exported) {}",
        "pub use crate::b::B; fn f(_: B) {}",
        "fn f() { assert!(g(crate::b::B)); }",
        "macro_rules! m { () => { $crate::b::B } }",
    ] {
        let b = "pub struct B(crate::a::A);";
        let text =
            format!("pub use b::B as Exported; mod a {{ pub struct A; {a} }} mod b {{ {b} }}");
        assert_eq!(report(&text), A_AND_B, "{a}");
    }
}

#[test]
fn a_long_cycle_is_shown_without_the_modules_that_only_lead_into_it() {
    let text = "mod a { pub struct A(crate::b::B); }
                mod b { pub struct B(crate::c::C); }
                mod c { pub struct C(crate::a::A, crate::e::E); }
                mod d { pub struct D(crate::a::A); }
                mod e { pub struct E; }";
    let edges = "a uses b::B\n  b uses c::C\n  c uses a::A";
    assert_eq!(report(text), format!("a cycle between a, b, c\n  {edges}"));
}

#[test]
fn a_parent_depends_on_its_child_only_if_its_own_code_uses_it() {
    let text = "pub use a::A; pub const LIMIT: u8 = 1; mod a { pub struct A([u8; super::LIMIT]); }";
    assert_eq!(report(text), "");
    assert_eq!(
        report(&format!("{text} fn f(_: A) {{}}")),
        "a cycle between a, crate\n  crate uses a::A\n  a uses crate::LIMIT"
    );
}

#[test]
fn two_folders_that_use_each_other_are_a_cycle() {
    let found = report_on(&[
        ("lib.rs", "mod a; mod b;"),
        ("a.rs", r#"mod one; #[path = "other.rs"] mod two;"#),
        ("a/one.rs", "pub struct One(crate::b::B);"),
        ("other.rs", "pub struct Two;"),
        ("b/mod.rs", "mod inner; pub use inner::*;"),
        ("b/inner.rs", "pub struct B(crate::a::two::Two);"),
    ]);
    let edges = "a::one uses b::inner::B\n  b::inner uses a::two::Two";
    assert_eq!(found, format!("a cycle between a, b\n  {edges}"));
}

#[test]
fn tests_comments_and_other_crates_make_no_cycle() {
    for a in [
        "#[cfg(test)] mod tests { use crate::b::B; }",
        "impl A { #[cfg(test)] fn f(_: crate::b::B) {} }",
        "fn f() { #[cfg(test)] crate::b::B::new(); }",
        "/** See [`crate::b::B`]. */ fn f() {}",
        "use crate::b::File;",
        "use crate::b::*; use std::B; fn f(_: B) {}",
        "use crate::b; fn f(b: u8) { g(b) }",
    ] {
        let b = "pub use std::fs::File; use crate::a::*; pub struct B(A);";
        let text = format!("mod a {{ pub struct A; {a} }} mod b {{ {b} }}");
        assert_eq!(report(&text), "", "{a}");
    }
}

#[test]
fn an_exported_macro_belongs_to_the_module_that_defines_it() {
    let text = "mod a { pub struct A; fn f() { crate::B!(); } }
                mod b { #[macro_export] macro_rules! B { () => { $crate::a::A } } }";
    assert_eq!(report(text), A_AND_B);
}

#[test]
fn a_module_that_cannot_be_read_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().join("lib.rs");
    fs::write(&root, "mod missing;").unwrap();
    let error = parse::modules(&root).err().unwrap();
    assert!(error.to_string().ends_with("missing/mod.rs"), "{error}");
}
