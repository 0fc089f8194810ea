/* How a collector counts stacks in the kernel. */
#pragma once

struct count_key {
	u64 stack_id;
	u64 policy;
};

/* RECORD_FILLING: a policy's quota is filling. */
struct filling_notice {
	u16 tag;
	u16 map_set;
	u32 policy;
};
