"""How a program's code and module-level state reach its workers.

| Module | Side | Job |
| --- | --- | --- |
| `imports`, `sources` | caller | Records the program's own modules as they are imported, and packs them |
| `settings`, `early_changes` | caller | Finds what the program has changed in those modules |
| `snapshot`, `global_pickling` | caller | Pickles each global that a task needs, with a version |
| `lazy_state` | caller | Recognises what a module makes on first use |
| `context` | both | What all tasks of a job share |
| `arguments`, `definitions` | both | What goes with the arguments of a call to an actor, and with its result |
| `importer`, `namespace` | worker | Serves the modules, and takes each global when its version changes |
| `pickling`, `functions`, `classes`, `exceptions` | both | Extends and corrects cloudpickle |
| `parts`, `memory`, `tensors` | both | Keeps large buffers and futures out of a pickle |
| `names`, `watching` | both | What travels by name, and whether an object has changed |

The *caller* is the process that submits tasks, and the *script* is its `__main__`. An *own module* is one from outside
the standard library and `site-packages`. A *watch* (`_native.Watch`) tells whether objects have changed: it is
*current* while it sees no change, and *complete* if it can see every change.

`import billet` loads `settings` and what that imports, so those modules import little.
"""
