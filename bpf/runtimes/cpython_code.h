/* Giving each code object an id, and sending the agent its name, file and line table once.
 *
 * They are copied here, while a frame keeps the object alive. If the agent read them later, the
 * process could have exited, put another object at the address, or made the read wait for ever. */
#pragma once
#include "runtimes/cpython_objects.h"
#include "unwind/handover.h"

/* Up to and including the last member that is read, in any version. */
#define CODE_BYTES 144
#define HASH_BLOCK_WORDS 8
#define HASH_BLOCK_BYTES (HASH_BLOCK_WORDS * sizeof(u64))
/* What is left over is sent with a later sample. */
#define MAX_BYTES_PER_SAMPLE (256 << 10)

/* Hashes up to MAX_PYTHON_TEXT_BYTES, and overwrites a block's worth of what follows. */
static __always_inline u64 hash_bytes(u64 hash, char *data, u64 bytes)
{
	u64 *words = (u64 *)data, end = bytes;

	OPAQUE(end);
	if (end > MAX_PYTHON_TEXT_BYTES)
		return hash;
#pragma unroll
	for (u32 i = 0; i < HASH_BLOCK_WORDS; i++)
		((u64 *)(data + end))[i] = 0;
	hash = mix(hash, bytes);
#pragma unroll
	for (u32 block = 0; block < MAX_PYTHON_TEXT_BYTES / HASH_BLOCK_BYTES; block++) {
#pragma unroll
		for (u32 i = 0; i < HASH_BLOCK_WORDS; i++)
			hash = mix(hash, *words++);
		if (bytes <= (block + 1) * HASH_BLOCK_BYTES)
			break;
	}
	return hash;
}

/* Of a long text this keeps the end, which has the function's own name, or the file's. */
static __always_inline void copy_text(struct cpython_layout *python, struct cpython_text *text,
				      u64 object)
{
	struct {
		u64 length, hash;
		u8 state;
	} head;
	u64 width, bytes, data;

	text->bytes = text->width = text->was_cut = 0;
	if (!READ_USER(&head, PYTHON_TEXT_STATE + 1 - PYTHON_OBJECT_LENGTH,
		       object + PYTHON_OBJECT_LENGTH))
		return;
	data = object + python->compact_data;
	if (!(head.state & PYTHON_TEXT_COMPACT_BIT))
		data = user_u64(data);
	else if (head.state & PYTHON_TEXT_ASCII_BIT)
		data = object + python->ascii_data;
	width = (head.state & PYTHON_TEXT_KIND_BITS) >> 2;
	bytes = head.length * width;
	OPAQUE(bytes);
	if (bytes > MAX_PYTHON_TEXT_BYTES) {
		data += bytes - MAX_PYTHON_TEXT_BYTES;
		bytes = MAX_PYTHON_TEXT_BYTES;
		text->was_cut = 1;
	}
	if (!READ_USER(text->data, bytes, data))
		return;
	text->bytes = bytes;
	text->width = width;
}

static __always_inline u64 hash_text(u64 hash, struct cpython_text *text)
{
	return hash_bytes(mix(hash, text->width), text->data, text->bytes);
}

/* Returns how many bytes were copied. */
static __always_inline u64 copy_lines(struct cpython_walk *walk, u64 table, u64 bytes, u64 limit)
{
	OPAQUE(bytes);
	if (bytes > limit)
		bytes = limit;
	if (!READ_USER(walk->lines, bytes, table + PYTHON_BYTES_DATA))
		return 0;
	return bytes;
}

static __always_inline void send_code(struct sample *sample, struct cpython_walk *walk, u64 id,
				      u64 table, u64 length)
{
	void *ring = ring_for_runtime(sample);
	u64 bytes;
	u32 sent = 1;

	if (!ring || walk->sent_bytes > MAX_BYTES_PER_SAMPLE)
		return;
	bytes = copy_lines(walk, table, length, MAX_PYTHON_LINES_BYTES);
	walk->sent_bytes += sizeof(walk->code) + bytes;
	if (!send_runtime_record(sample, ring, &walk->record, id, sizeof(walk->code) + bytes, false))
		return;
	/* A page that is not in memory cannot be read now, and may be there the next time. */
	if (walk->code.file.width && (bytes || !length))
		bpf_map_update_elem(MAP(SENT), &id, &sent, BPF_ANY);
}

/* Returns zero for what is no code object. An address alone is no id: code that is compiled and
 * dropped in a loop lands at the same one, with its name and file at the same ones too. From 3.12
 * a code object has a serial number. Before, only its content tells it from the last. */
static __always_inline u64 identify_code(struct sample *sample, struct cpython_walk *walk,
					 u64 address)
{
	struct cpython_layout *python = &walk->layout;
	u64 id, type, version, table, length, file;

	if (!READ_USER(walk->object, CODE_BYTES, address))
		return 0;
	type = MEMBER(u64, walk, PYTHON_OBJECT_TYPE);
	if (type != walk->code_type && !is_code_type(walk, type))
		return 0;
	version = python->code_version ? MEMBER(u32, walk, python->code_version) : 0;
	file = MEMBER(u64, walk, python->code_file);
	id = mix(mix(mix(walk->salt, address), version), file) | 1;
	if (version && bpf_map_lookup_elem(MAP(SENT), &id))
		return id;

	walk->code.first_line = MEMBER(u32, walk, python->code_first_line);
	copy_text(python, &walk->code.name, MEMBER(u64, walk, python->code_name));
	if (file != walk->file) {
		copy_text(python, &walk->code.file, file);
		walk->file = file;
		walk->file_hash = hash_text(walk->salt, &walk->code.file);
	}
	table = MEMBER(u64, walk, python->code_lines);
	/* A table that can't be read must not pass for an empty one. */
	if (!READ_USER(&length, sizeof(length), table + PYTHON_OBJECT_LENGTH))
		length = -1;
	if (!version) {
		u64 hash = mix(mix(walk->file_hash, walk->code.first_line), length);

		hash = hash_text(hash, &walk->code.name);
		id = hash_bytes(hash, walk->lines,
				copy_lines(walk, table, length, MAX_PYTHON_TEXT_BYTES)) | 1;
		if (bpf_map_lookup_elem(MAP(SENT), &id))
			return id;
	}
	if (walk->code.name.width)
		send_code(sample, walk, id, table, length);
	return id;
}
