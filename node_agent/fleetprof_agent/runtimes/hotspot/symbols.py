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
    "return_barrier": b"_ZN12StubRoutines19_cont_returnBarrierE",
    "entry_return": b"_ZN17ContinuationEntry10_return_pcE",
    "entry_blob": b"_ZN17ContinuationEntry14_enter_specialE",
    "tail": b"_ZN28jdk_internal_vm_Continuation12_tail_offsetE",
    "chunk_parent": b"_ZN26jdk_internal_vm_StackChunk14_parent_offsetE",
    "chunk_continuation": b"_ZN26jdk_internal_vm_StackChunk12_cont_offsetE",
    "chunk_size": b"_ZN26jdk_internal_vm_StackChunk12_size_offsetE",
    "chunk_bottom": b"_ZN26jdk_internal_vm_StackChunk14_bottom_offsetE",
    "chunk_sp": b"_ZN26jdk_internal_vm_StackChunk10_sp_offsetE",
    "chunk_pc": b"_ZN26jdk_internal_vm_StackChunk10_pc_offsetE",
    "chunk_stack": b"_ZN23InstanceStackChunkKlass16_offset_of_stackE",
    "compressed": b"UseCompressedOops",
    "zgc": b"UseZGC",
    "generational": b"ZGenerational",
}
"""What the tables leave out. Nearly every JDK keeps its symbol table, for its crash reports."""
