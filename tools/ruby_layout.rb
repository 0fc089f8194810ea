# Prints the layout of the Ruby that runs it, as runtimes/ruby/layouts.py has it.
#
# No headers ship for these structures. So it makes objects whose content it knows, and looks for
# that in its own memory. It fails if something has changed that bpf/runtimes/ruby* takes for fixed.
require "json"
require "objspace"

GC.disable
MEMORY = File.open("/proc/self/mem", "rb")
CLASS_BYTES = 160

def bytes(address, size)
  MEMORY.pread(size, address)
rescue SystemCallError, RangeError
  "\0".b * size
end

def word(address) = bytes(address, 8).unpack1("Q")
def int(address) = bytes(address, 4).unpack1("l")
def address_of(object) = JSON.parse(ObjectSpace.dump(object))["address"].hex
def offset_where(size, &test) = 16.step(size - 8, 8).find(&test)
def check(what, holds) = holds || abort("#{what} has changed in Ruby #{RUBY_VERSION}")
def internal_kind(address) = word(address) & 0xf01f

def context
  thread = word(address_of(Thread.current) + 32)
  words = RubyVM::DEFAULT_PARAMS[:thread_vm_stack_size] / 8
  found = offset_where(128) { word(word(thread + _1) + 8) == words }
  word(thread + check("rb_execution_context_t", found))
end

CONTEXT = context
def frame_at_depth(depth) = depth.zero? ? word(CONTEXT + 16) : frame_at_depth(depth - 1)
FRAME_BYTES = frame_at_depth(0) - frame_at_depth(1)

# The control frame of the innermost method or block whose `self` is this object.
def frame_of(object)
  wanted = address_of(object)
  last = word(CONTEXT) + 8 * word(CONTEXT + 8) - FRAME_BYTES
  frames = last.step(frame_at_depth(0), -FRAME_BYTES).select { word(_1 + 24) == wanted }
  check("rb_control_frame_t", frames.first)
end

module Probe
  module Owner
    # Its environment stays on the stack, and its `self` is in no other frame.
    def probe
      "a" =~ /a/
      Probe.look_at(self, __LINE__ - 2)
    end
  end

  def self.look_at(object, line)
    frame = frame_of(object)
    iseq, env = word(frame + 16), word(frame + 32)
    check("A method frame's flags", word(env) & 0x7fff0023 == 0x11110003)
    check("vm_svar", internal_kind(word(env - 16)) == 0x201a)
    check_method(word(word(env - 16) + 8))
    check("rb_iseq_t", internal_kind(iseq) == 0x701a)
    body = word(iseq + 16)
    check("The code of an iseq", (word(frame) - word(body + 8)).between?(8, 8 * int(body + 4)))
    check("The label of an iseq", bytes(word(body + 80), 40).include?("probe"))
    check("The path of an iseq", [5, 7].include?(word(word(body + 64)) & 31))
    lines = check("insns_info", offset_where(128) { int(word(body + _1)) == line + 1 })
    check("iseq_insn_info_entry", int(word(body + lines) + 12 * (int(body + lines + 16) - 1)) == line + 3)
    check("succ_index_table", word(word(body + lines + 24)) & 0x7f == 1)
    lines
  end

  def self.check_method(entry)
    check("rb_method_entry_t", internal_kind(entry) == 0x601a && word(entry + 32) == address_of(Owner))
    definition = word(entry + 16)
    check("original_id", word(definition + 32) == word(entry + 24))
    check("method_serial", word(definition + 40).between?(1000, 100_000))
  end
end

def embedded?(array) = word(address_of(array)) & 1 << 13 != 0

text = "needle".dup
singleton = address_of(Probe.singleton_class)
name = address_of(Probe.name)
check("RString", word(address_of("x" * 1000) + 16) == 1000 && word(address_of(text)) & 0x201f == 5)
check("RArray", word(word(address_of([1] * 1000) + 32)) == 3 && word(address_of([1, 2])) >> 15 & 3 == 2)
# Before 3.3 these two are hidden variables. A class's slot may then hold nothing so far out.
are_members = RUBY_VERSION >= "3.3"
member = ->(object, value) { check("rb_classext_t", offset_where(CLASS_BYTES) { word(object + _1) == value }) }

puts JSON.generate(
  frame_bytes: FRAME_BYTES,
  body_lines: Object.new.extend(Probe::Owner).probe,
  embedded_text: bytes(address_of(text), 40).index(text),
  array_length_mask: embedded?([nil] * 4) ? 127 : 3,
  singleton_flag: word(singleton) & ~word(address_of(Class.new)) & 3 << 12,
  class_name: are_members ? member.(address_of(Probe), name) : 0,
  class_attached: are_members ? member.(singleton, address_of(Probe)) : 0
)
