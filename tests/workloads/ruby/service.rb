# A shop on Sinatra, Rack and WEBrick. tools/shops/load.py says what its routes do.
require "digest"
require "erb"
require "json"
require "sinatra/base"
require "webrick"

module Shop
  Item = Struct.new(:name, :cents) do
    def price = cents
  end

  class Service < Sinatra::Base
    PAGE = ERB.new("<% items.each do |item| %><li><%= item['name'] %>: <%= item['cents'] %></li><% end %>")
    RECENT = []
    @@season = 0

    def stock
      items = Array.new(300) { |n| Item.new("item-#{(n * 7919).to_s(36)}", n * 7919 % 10_007) }
      RECENT.shift if RECENT.push(items).size > 50
      items
    end

    # The template is compiled anew each time, so its code is freed and its memory reused.
    def render_page(items)
      PAGE.result_with_hash(items: JSON.parse(JSON.generate(items.map(&:to_h))))
    end

    def catalog
      render_page(stock.sort_by(&:cents))
    end

    def total(items)
      10.times.sum { items.sum { |item| item.price * 1.2 } }
    end

    def order
      Digest::SHA256.base64digest(total(stock).to_s)
    end

    def matches(items, pattern)
      items.count do |item|
        raise KeyError, item.name if (item.cents % 20).zero?
        pattern.match?(item.name)
      rescue KeyError
        false
      end
    end

    def search
      matches(stock, /([a-z]+)-(\w*[#{@@season}-9])+$/).to_s
    end

    # A new season redefines a hot method, and moves objects.
    before do
      season = params[:season].to_i
      if season != @@season
        @@season = season
        Item.class_eval("def price = cents / #{season + 1}.0", __FILE__, __LINE__)
        GC.compact
      end
    end

    get("/catalog") { catalog }
    get("/order") { order }
    get("/search") { search }
    get("/collections") { GC.count.to_s }
  end
end

options = { Host: "127.0.0.1", Port: 0, AccessLog: [] }
options[:AcceptCallback] = ->(socket) { socket.setsockopt(:TCP, :NODELAY, 1) }
Rack::Handler.get("webrick").run(Shop::Service, **options) do |server|
  $stdout.syswrite("ready on port #{server.config[:Port]}\n")
end
