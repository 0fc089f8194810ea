/* Giving each function an id, and sending the agent its name, class and file once.
 *
 * No address identifies a function. Each request's are dropped at its end, as all are when opcache
 * restarts, and the next ones land at the same addresses, with their names at the same ones too. So
 * an id is made of the content of those names, of which PHP has nearly always stored a hash. All the
 * processes of a cgroup then have the same ids, and a new worker has nothing to send.
 *
 * That takes up to five reads for a frame. But a declared function lasts as long as its request, so
 * within one, a call that has been met before takes none. */
#pragma once
#include "runtimes/php_shared.h"
#include "unwind/handover.h"

#define FLAGS(flags) ((u64)(flags) << 32)
#define OF_LINK(php, member) ((php)->link[(member) / sizeof(u64)])
/* A member of the function that was last copied. The mask is for the verifier. */
#define OF_FUNCTION(type, php, offset) \
	(*(type *)((php)->object + ((offset) & (PHP_FUNCTION_ROOM - sizeof(type)))))

static __always_inline struct php_walk *php_walk(void)
{
	return array_entry(MAP(PHP_WALK), 0);
}

/* Of a long text this keeps the start or the end. Returns the text's length, or -1. */
static __always_inline u64 copy_string(void *to, u64 string, bool keeps_end)
{
	u64 length, bytes, data = string + PHP_STRING_DATA;

	if (!READ_USER(&length, sizeof(length), string + PHP_STRING_LENGTH))
		return -1;
	bytes = length;
	OPAQUE(bytes);
	if (bytes > MAX_PHP_TEXT_BYTES) {
		data += keeps_end * (bytes - MAX_PHP_TEXT_BYTES);
		bytes = MAX_PHP_TEXT_BYTES;
	}
	return READ_USER(to, bytes, data) ? length : -1;
}

/* Zero if the string can't be read. PHP's hash is weak, so the first bytes count too. */
static __always_inline u64 key_of_string(struct php_walk *php, u64 string)
{
	u64 *head = php->text, hash, length, start;

	if (!string)
		return 1;
	if (!READ_USER(head, PHP_STRING_DATA, string + PHP_STRING_HASH))
		return 0;
	hash = head[0], length = head[1], start = head[2];
	if (!hash) {
		php->string = string;
		return CALL(php_hash_string) ? php->key | 1 : 0;
	}
	/* Anything may follow a short one. */
	start &= (at_most(length, 7) << 8 * (length & 7)) - 1;
	return mix(mix(hash, length), start) | 1;
}

static __always_inline bool copy_text(struct php_text *text, u64 string, bool keeps_end)
{
	u64 length = string ? copy_string(text->data, string, keeps_end) : 0;

	text->was_cut = length > MAX_PHP_TEXT_BYTES;
	text->bytes = text->was_cut ? MAX_PHP_TEXT_BYTES : length;
	return length != -1;
}

/* Neighbours in a stack often share their class and their file. */
static __always_inline void know_class(struct php_walk *php, u64 address)
{
	struct php_known_text *known = &php->class_name;

	if (address == known->address)
		return;
	known->address = address;
	known->string = address ? user_u64(address + PHP_CLASS_NAME) : 0;
	known->key = address && !known->string ? 0 : key_of_string(php, known->string);
}

static __always_inline void know_file(struct php_walk *php, u64 string)
{
	if (string == php->file.string)
		return;
	php->file.string = string;
	php->file.key = key_of_string(php, string);
}

/* Of the function that was last copied. Zero if one of its names can't be read. */
static __always_inline u64 identify_function(struct php_walk *php, struct php_seen *seen)
{
	u64 name, *sent;

	know_class(php, OF_FUNCTION(u64, php, PHP_FUNCTION_CLASS));
	BARRIER();
	know_file(php, OF_FUNCTION(u64, php, php->layout.function_file));
	BARRIER();
	name = key_of_string(php, OF_FUNCTION(u64, php, PHP_FUNCTION_NAME));
	if (!name || !php->class_name.key || !php->file.key)
		return 0;
	php->id = mix(mix(mix(mix(php->salt, name), php->class_name.key), php->file.key), seen->first_line) | 1;
	php->function.first_line = seen->first_line;
	BARRIER();
	sent = &php->sent[index_below(php->id >> 1, PHP_RECENT_IDS)];
	if (*sent != php->id && CALL(php_send_function))
		*sent = php->id;
	seen->is_lasting = *sent == php->id && OF_FUNCTION(u64, php, PHP_FUNCTION_NAME) &&
			   !(OF_FUNCTION(u32, php, PHP_FUNCTION_FLAGS) & php->layout.transient_flags);
	return php->id;
}

/* An internal function is smaller, and may end where its page does. */
static __always_inline bool copy_function(struct php_walk *php, u64 address)
{
	u64 bytes = (php->layout.function_first_line + sizeof(u32)) & (PHP_FUNCTION_ROOM - 1);
	u8 type;

	if (READ_USER(php->object, bytes, address)) {
		type = OF_FUNCTION(u8, php, PHP_FUNCTION_TYPE);
		if (type != PHP_TYPE_INTERNAL)
			return (type == PHP_TYPE_USER || type == PHP_TYPE_EVAL) &&
			       OF_FUNCTION(u64, php, php->layout.function_file);
	} else if (!READ_USER(php->object, PHP_FUNCTION_CLASS + sizeof(u64), address) ||
		   OF_FUNCTION(u8, php, PHP_FUNCTION_TYPE) != PHP_TYPE_INTERNAL) {
		return false;
	}
	OF_FUNCTION(u64, php, php->layout.function_file) = 0;
	OF_FUNCTION(u32, php, php->layout.function_first_line) = 0;
	OF_FUNCTION(u32, php, php->layout.function_opcode_count) = 0;
	return true;
}

/* NULL for what is no function. Its type is zero if it is one of the engine's, which has no name. */
static __always_inline struct php_seen *see_function(struct php_walk *php, u64 address)
{
	struct php_seen *seen = &php->seen[index_below(mix(0, address), PHP_RECENT_FUNCTIONS)];

	if (seen->address == address && seen->serial == php->serial)
		return seen;
	if (!copy_function(php, address))
		return NULL;
	BARRIER();
	*seen = (struct php_seen){
		.address = address,
		.serial = php->serial,
		.opcodes = OF_FUNCTION(u64, php, php->layout.function_opcodes),
		.opcode_bytes = (u64)OF_FUNCTION(u32, php, php->layout.function_opcode_count) * PHP_OPLINE_BYTES,
		.first_line = OF_FUNCTION(u32, php, php->layout.function_first_line),
		.type = OF_FUNCTION(u8, php, PHP_FUNCTION_TYPE),
	};
	if (seen->type == PHP_TYPE_INTERNAL && !OF_FUNCTION(u64, php, PHP_FUNCTION_NAME))
		seen->type = 0;
	else
		seen->id = identify_function(php, seen);
	return seen;
}

static __always_inline u64 key_of_call(struct php_walk *php)
{
	return mix(mix(php->request, OF_LINK(php, PHP_FRAME_FUNCTION)), OF_LINK(php, PHP_FRAME_OPLINE));
}

/* Sets the id and the line of the frame in hand, if it is a caller that this request has had. */
static __always_inline bool recall_call(struct php_walk *php)
{
	u64 key = key_of_call(php);
	volatile struct php_known_call *known = array_entry(MAP(PHP_CALLS), key % PHP_KNOWN_CALLS);

	if (!known || !php->request || !php->found)
		return false;
	php->next_id = known->id;
	php->next_line = known->line;
	return known->check == key + mix(php->next_id, php->next_line);
}

static __always_inline void remember_call(struct php_walk *php)
{
	u64 key = key_of_call(php);
	struct php_known_call *known = array_entry(MAP(PHP_CALLS), key % PHP_KNOWN_CALLS);

	if (known && php->request && php->found)
		*known = (struct php_known_call){key + mix(php->next_id, php->next_line), php->next_id,
						 php->next_line};
}
