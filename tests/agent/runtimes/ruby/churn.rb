# Makes a class, a method, a block and a script, runs them, and drops them, so that the next ones
# take their places. All that belongs together has one number in its names. It also moves the rest.
def spin
  turns = 20_000
  nil while (turns -= 1) > 0
end

def relay = yield

def round(number)
  eval <<~RUBY, nil, "script_#{number}.rb", number
    class ::Class#{number}
      def method_#{number} = relay { spin }
      def shared = method_#{number}
    end
    ::Class#{number}.new.shared
    relay { spin }
  RUBY
  Object.send(:remove_const, "Class#{number}")
end

GC.auto_compact = true
$stdout.syswrite("ready\n")
# Names of one length, so that their strings take each other's places too.
(1000..9999).cycle do |number|
  round(number)
  GC.start(full_mark: false)
  GC.compact if (number % 10).zero?
end
