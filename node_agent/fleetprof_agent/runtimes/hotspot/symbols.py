"""The symbols of libjvm that are read."""

TABLES = {
    "Struct": ("TypeName", "FieldName", "IsStatic", "Offset", "Address"),
    "Type": ("TypeName", "Size"),
}
"""Each of the JVM's tables, and the members of its entries."""

EXPORTED = tuple(
    f"gHotSpotVM{table}{suffix}"
    for table, members in TABLES.items()
    for suffix in ("s", "EntryArrayStride", *(f"Entry{each}Offset" for each in members))
)

OPTIONAL = {
    "stubs": b"_ZN12StubCodeDesc5_listE",
}
"""What the tables leave out. Nearly every JDK keeps its symbol table, for its crash reports."""
