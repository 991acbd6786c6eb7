//! Reads what each module of a crate defines, imports and names.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{
    Attribute, Expr, ImplItem, Item, ItemMod, ItemUse, Lit, Meta, Stmt, UseTree, Visibility,
};

/// The segments of a path. Those of a module leave out `crate`, so the root has none.
pub type Segments = Vec<String>;
/// A crate's modules, by their paths.
pub type Modules = BTreeMap<Segments, Module>;

/// One module, with every path as it is written there.
#[derive(Default)]
pub struct Module {
    /// The items that it defines.
    pub items: BTreeSet<String>,
    /// Each name that a `use` brings in, and its path.
    pub imports: Vec<(String, Segments)>,
    /// The modules of which a `use` brings in every name.
    pub globs: Vec<Segments>,
    /// The paths in its code and its private imports. A re-export is not among them.
    pub mentions: BTreeSet<Segments>,
}

/// Reads the crate whose first file is `root`.
pub fn modules(root: &Path) -> Result<Modules> {
    let (mut modules, folder) = (Modules::new(), folder_of(root));
    add(&mut modules, Vec::new(), &read(root)?, folder, folder)?;
    Ok(modules)
}

fn folder_of(file: &Path) -> &Path {
    file.parent().unwrap_or(file)
}

fn read(file: &Path) -> Result<Vec<Item>> {
    let failed = || format!("cannot read {}", file.display());
    let text = fs::read_to_string(file).with_context(failed)?;
    Ok(syn::parse_file(&text).with_context(failed)?.items)
}

/// Adds a module and its children, whose files are in `folder`. A `#[path]` starts at `beside`.
fn add(
    modules: &mut Modules,
    path: Segments,
    items: &[Item],
    folder: &Path,
    beside: &Path,
) -> Result<()> {
    for item in items {
        let (name, attributes) = describe(item);
        if is_for_tests(attributes) {
            continue;
        }
        if let Item::Mod(child) = item {
            add_child(modules, &path, child, folder, beside)?;
            continue;
        }
        let module = modules.entry(path.clone()).or_default();
        module.items.extend(name.clone());
        module.visit_item(item);
        if let Some(name) = name.filter(|_| find(attributes, "macro_export").is_some()) {
            let home = [&["crate".into()], &path[..], std::slice::from_ref(&name)].concat();
            modules
                .entry(Vec::new())
                .or_default()
                .imports
                .push((name, home));
        }
    }
    modules.entry(path).or_default();
    Ok(())
}

fn add_child(
    modules: &mut Modules,
    parent: &[String],
    child: &ItemMod,
    folder: &Path,
    beside: &Path,
) -> Result<()> {
    let name = child.ident.to_string();
    let (own, path) = (folder.join(&name), [parent, &[name]].concat());
    if let Some((_, items)) = &child.content {
        return add(modules, path, items, &own, &own);
    }
    let plain = own.with_extension("rs");
    let file = match find(&child.attrs, "path").and_then(text) {
        Some(given) => beside.join(given),
        None if plain.exists() => return add(modules, path, &read(&plain)?, &own, folder),
        None => own.join("mod.rs"),
    };
    add(
        modules,
        path,
        &read(&file)?,
        folder_of(&file),
        folder_of(&file),
    )
}

/// The name that an item defines, if any, and its attributes.
fn describe(item: &Item) -> (Option<String>, &[Attribute]) {
    let (name, attributes) = match item {
        Item::Const(it) => (Some(&it.ident), &it.attrs),
        Item::Enum(it) => (Some(&it.ident), &it.attrs),
        Item::Fn(it) => (Some(&it.sig.ident), &it.attrs),
        Item::Impl(it) => (None, &it.attrs),
        Item::Macro(it) => (it.ident.as_ref(), &it.attrs),
        Item::Mod(it) => (None, &it.attrs),
        Item::Static(it) => (Some(&it.ident), &it.attrs),
        Item::Struct(it) => (Some(&it.ident), &it.attrs),
        Item::Trait(it) => (Some(&it.ident), &it.attrs),
        Item::Type(it) => (Some(&it.ident), &it.attrs),
        Item::Union(it) => (Some(&it.ident), &it.attrs),
        Item::Use(it) => (None, &it.attrs),
        _ => return (None, &[]),
    };
    (name.map(ToString::to_string), attributes)
}

fn find<'a>(attributes: &'a [Attribute], name: &str) -> Option<&'a Meta> {
    attributes
        .iter()
        .map(|it| &it.meta)
        .find(|it| it.path().is_ident(name))
}

fn text(meta: &Meta) -> Option<String> {
    match &meta.require_name_value().ok()?.value {
        Expr::Lit(syn::ExprLit {
            lit: Lit::Str(text),
            ..
        }) => Some(text.value()),
        _ => None,
    }
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let lists = attributes
        .iter()
        .filter_map(|it| it.meta.require_list().ok());
    let mut conditions = lists
        .filter(|it| it.path.is_ident("cfg"))
        .map(|it| it.tokens.to_string().replace(' ', ""));
    conditions.any(|it| it == "test" || it.starts_with("all(test,"))
}

impl Module {
    fn import(&mut self, mut path: Segments, tree: &UseTree, private: bool) {
        let (last, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.import(path, &step.tree, private);
            }
            UseTree::Group(group) => {
                return group
                    .items
                    .iter()
                    .for_each(|it| self.import(path.clone(), it, private));
            }
            UseTree::Glob(_) => return self.globs.push(path),
            UseTree::Name(it) => (&it.ident, None),
            UseTree::Rename(it) => (&it.ident, Some(it.rename.to_string())),
        };
        path.extend((last != "self").then(|| last.to_string()));
        // A trait is imported for its methods, and may be named nowhere else.
        if private {
            self.mentions.insert(path.clone());
        }
        self.imports
            .extend(alias.or(path.last().cloned()).map(|name| (name, path)));
    }

    /// A macro's input has no grammar, so whatever looks like a path is taken for one.
    fn scan(&mut self, tokens: TokenStream) {
        let (mut path, mut signs) = (Segments::new(), String::new());
        for token in tokens {
            match token {
                TokenTree::Punct(sign) => {
                    signs.push(sign.as_char());
                    continue;
                }
                TokenTree::Ident(name) if signs == "::" => path.push(name.to_string()),
                // A field or a method.
                TokenTree::Ident(_) if signs == "." => {}
                TokenTree::Ident(name) => {
                    _ = self
                        .mentions
                        .insert(std::mem::replace(&mut path, vec![name.to_string()]))
                }
                TokenTree::Group(group) => self.scan(group.stream()),
                TokenTree::Literal(_) => {}
            }
            signs.clear();
        }
        self.mentions.insert(path);
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.import(
            Vec::new(),
            &item.tree,
            matches!(item.vis, Visibility::Inherited),
        );
    }

    fn visit_impl_item(&mut self, item: &ImplItem) {
        if !matches!(item, ImplItem::Fn(function) if is_for_tests(&function.attrs)) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_stmt(&mut self, statement: &Stmt) {
        let attributes = match statement {
            Stmt::Item(item) => describe(item).1,
            Stmt::Local(it) => &it.attrs,
            Stmt::Macro(it) => &it.attrs,
            Stmt::Expr(Expr::Block(it), _) => &it.attrs,
            Stmt::Expr(Expr::Call(it), _) => &it.attrs,
            Stmt::Expr(..) => &[],
        };
        if !is_for_tests(attributes) {
            visit::visit_stmt(self, statement);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.leading_colon.is_none() {
            self.mentions.insert(
                path.segments
                    .iter()
                    .map(|it| it.ident.to_string())
                    .collect(),
            );
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.scan(call.tokens.clone());
    }
}
