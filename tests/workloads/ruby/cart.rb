# A program of known shape. tools/shops/shape.py describes it, and reads the comments "at ...".
module Shop
  class Cart
    UNIT = 40_000

    def initialize
      @sum = 0
    end

    def price(steps)
      x = @sum; x = (x * 31 + 1) & 0xffffff while (steps -= 1) >= 0; @sum = x # at price
    end

    def tax(unit)
      price(6 * unit) # at tax
    end

    def discount(unit)
      price(3 * unit) # at discount
    end

    def weigh(unit)
      price(unit) # at weigh
    end

    def ship(unit)
      [unit].sum { |each| weigh(each) } # at ship
    end

    def checkout(unit)
      tax(unit) # at checkout tax
      discount(unit) # at checkout discount
      ship(unit) # at checkout ship
    end

    def layers(depth, unit)
      if depth > 1 then layers(depth - 1, unit) # at layers layers
      else checkout(unit) # at layers checkout
      end
    end

    def rest(ms)
      sleep(ms / 1000.0) # at rest
    end

    def warm_up
      500.times { layers(3, 20) }
    end

    def serve(depth, rest_ms, finish)
      while Time.now < finish
        unit = UNIT / 2 + rand(UNIT)
        layers(depth, unit) # at serve layers
        rest(rest_ms) if rest_ms > 0 # at serve rest
      end
    end
  end
end

depth, rest_ms, seconds = ARGV.map(&:to_i)
cart = Shop::Cart.new
cart.warm_up
$stdout.syswrite("ready\n")
Thread.new { cart.serve(depth, rest_ms, Time.now + seconds) }.join
