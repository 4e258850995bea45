"""`plan`: chooses the layouts of a module's parameters and inputs under a memory budget, with no cluster at hand."""
