# Reaches `spin` by every kind of frame, again and again. A comment "as NAME" says what the frame at
# its line is called. It prints the lines of each way as Ruby's own backtrace has them, then "ready".
require "json"
require "zlib"

WAYS = {}
TURNS = 30_000

# Before 3.4 a backtrace has a second line for a method that is in its `rescue`.
def lines_of(locations)
  once = locations.chunk_while { |inner, _| inner.label.start_with?("rescue in") }.map(&:first)
  once.select { _1.path == __FILE__ }.map(&:lineno)
end

def spin
  WAYS[lines_of(caller_locations)] = true unless $is_ready
  turns = $is_ready ? TURNS : 1
  nil while (turns -= 1) > 0
end

module Shop
  module Taxed
    def tax = spin # as Shop::Taxed#tax
  end

  module Audited
    def total = super # as Shop::Audited#total
  end

  module Tools
    def round = spin # as Shop::Tools.round
    module_function :round
  end

  def self.open = spin # as Shop.open

  class Cart
    include Taxed
    prepend Audited
    # From 3.2 a class's name lies behind all of these.
    40.times { instance_variable_set("@setting_#{_1}", _1) }

    def total = spin # as Shop::Cart#total
    def größe = spin # as Shop::Cart#größe
    def +(_other) = spin # as Shop::Cart#+
    def original = spin # as Shop::Cart#original
    alias renamed original

    def method_missing(*) = spin # as Shop::Cart#method_missing

    def nested
      [1].cycle(1) do # as Shop::Cart#nested
        { a: 1 }.each_pair do # as block in Shop::Cart#nested
          spin # as block (2 levels) in Shop::Cart#nested
        end
      end
    end

    def matched
      "a" =~ /a/
      yielder do # as Shop::Cart#matched
        spin # as block in Shop::Cart#matched
      end
    end

    def yielder = yield # as Shop::Cart#yielder

    def closure
      proc do
        spin # as block in Shop::Cart#closure
      end
    end

    define_method(:made) do
      yielder do # as Shop::Cart#made
        spin # as block in Shop::Cart#made
      end
    end

    def rescued
      raise "no"
    rescue RuntimeError
      spin # as Shop::Cart#rescued
    end

    class << self
      def build = spin # as Shop::Cart.build
    end
  end
end

ANONYMOUS = Class.new do
  def unowned = spin # as unowned
end.new
inner = Module.new.const_set(:Inner, Class.new)
inner.class_eval do
  def within = spin # as within
end
INNER = inner.new
SINGLE = Object.new
def SINGLE.alone = spin # as alone
LAMBDA = lambda do
  spin # as block in <main>
end

# Its table of lines has several blocks.
LONG = (1..600).map { [9, 300, 590].include?(_1) ? "spin" : "x = x.succ" }
eval "def long(x = 0)\n#{LONG.join("\n")}\nend", binding, "long.rb", 0

def in_fiber
  loop do
    spin # as block in Object#in_fiber
    Fiber.yield
  end
end

def in_thread = spin # as Object#in_thread

TEXT = Random.bytes(20_000)
def without_gvl = Zlib::Deflate.deflate(TEXT)

CART = Shop::Cart.new
CLOSURE = CART.closure
FIBER = Fiber.new { in_fiber }

def all_ways
  CART.tax
  CART.total
  CART.größe
  CART + 1
  CART.renamed
  CART.unheard_of
  CART.nested
  CART.matched
  CART.made
  CART.rescued
  CLOSURE.call
  Shop.open
  Shop::Tools.round
  Shop::Cart.build
  ANONYMOUS.unowned
  INNER.within
  SINGLE.alone
  LAMBDA.call
  long
  FIBER.resume
  Thread.new { in_thread }.join
  without_gvl
end

def work
  rounds = 0
  while true
    all_ways
    next unless (rounds += 1) == 40

    $is_ready = true
    # The child goes on, as a server's worker does.
    Process.wait if ARGV.include?("fork") && fork
    RubyVM::YJIT.enable if ARGV.include?("enable")
    $stdout.syswrite("#{JSON.generate(WAYS.keys)}\nready\n")
  end
end

work
