//! Follows a path to the module that defines its item.

use crate::parse::{Modules, Segments};

/// What a path in the crate stands for.
enum Meaning {
    Module(Segments),
    /// The module that defines it, and its name there.
    Item(Segments, String),
}

/// The home and the name of the item that `path` means in the module `from`. A module is no item,
/// and neither is a local variable or anything of another crate.
pub fn item(modules: &Modules, from: &[String], path: &[String]) -> Option<(Segments, String)> {
    let mut search = Search {
        modules,
        open: Vec::new(),
    };
    match search.path(from, path, false)? {
        Meaning::Item(home, name) => Some((home, name)),
        Meaning::Module(_) => None,
    }
}

struct Search<'a> {
    modules: &'a Modules,
    /// The look-ups that are under way, as imports can lead back to themselves.
    open: Vec<(Segments, String)>,
}

impl Search<'_> {
    /// A function and a module can share a name. `leads_on` says that more segments follow this
    /// path, so that it means the module.
    fn path(&mut self, from: &[String], path: &[String], leads_on: bool) -> Option<Meaning> {
        let mut module = from.to_vec();
        for (index, name) in path.iter().enumerate() {
            match name.as_str() {
                "crate" => module.clear(),
                "super" => _ = module.pop()?,
                "self" => {}
                _ => match self.name(&module, name, leads_on || index + 1 < path.len()) {
                    Some(Meaning::Module(inner)) => module = inner,
                    // The module has it from a macro, unless it imports it from another crate.
                    None if index > 0 && !self.may_import(&module, name) => {
                        return Some(Meaning::Item(module, name.clone()));
                    }
                    other => return other,
                },
            }
        }
        Some(Meaning::Module(module))
    }

    fn may_import(&self, module: &[String], name: &str) -> bool {
        let module = &self.modules[module];
        !module.globs.is_empty() || module.imports.iter().any(|it| it.0 == name)
    }

    fn name(&mut self, module: &[String], name: &str, leads_on: bool) -> Option<Meaning> {
        let child = [module, &[name.to_owned()]].concat();
        let child = self
            .modules
            .contains_key(&child)
            .then_some(Meaning::Module(child));
        if leads_on && child.is_some() {
            return child;
        }
        let (scope, key) = (&self.modules[module], (module.to_vec(), name.to_owned()));
        if scope.items.contains(name) && !(leads_on && name.starts_with(char::is_lowercase)) {
            return Some(Meaning::Item(key.0, key.1));
        }
        if self.open.contains(&key) {
            return child;
        }
        self.open.push(key);
        let mut imports = scope.imports.iter().filter(|it| it.0 == name).peekable();
        // A name that is imported by itself hides those that come with a `*`.
        let found = match imports.peek().is_some() || child.is_some() {
            true => imports
                .find_map(|it| self.path(module, &it.1, leads_on))
                .or(child),
            false => scope
                .globs
                .iter()
                .find_map(|glob| match self.path(module, glob, true)? {
                    Meaning::Module(source) => self.name(&source, name, leads_on),
                    Meaning::Item(..) => None,
                }),
        };
        self.open.pop();
        found
    }
}
