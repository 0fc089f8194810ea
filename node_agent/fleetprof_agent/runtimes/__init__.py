"""One folder for each language runtime whose frames the native unwinder can't read or name."""
