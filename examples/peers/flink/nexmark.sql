-- The queries of examples/src/bin/bench/queries, with the same columns. Flink SQL cannot run q6, which takes a
-- moving mean of rows that change.
create temporary view person as select n1 as id, s1 as name, s2 as city, s3 as state, ts from events where kind = 0;

create temporary view auction as
select n1 as id, s1 as item, s2 as description, n2 as initial_bid, n3 as reserve, t, n4 as expires,
    n5 as seller, n6 as category, s3 as extra, ts
from events where kind = 1;

create temporary view bid as
select n1 as auction, n2 as bidder, n3 as price, s1 as channel, s2 as url, t, s3 as extra, ts, pt,
    date_format(ts, 'yyyy-MM-dd') as dt, date_format(ts, 'HH:mm') as hm, n3 * 908 / 1000 as euros
from events where kind = 2;

create temporary view pairs as
select a.id, a.item, a.description, a.initial_bid, a.reserve, a.t as opens, a.expires, a.seller, a.category,
    a.extra as about, b.auction, b.bidder, b.price, b.channel, b.url, b.t, b.extra
from auction a join bid b on a.id = b.auction;

create temporary view counts as
select auction, count(*) as bids, window_start, window_end
from table(hop(table bid, descriptor(ts), interval '2' second, interval '10' second))
group by auction, window_start, window_end;

create temporary table side_input (id bigint, text string) with ('connector' = 'bench');

-- q0
select auction, bidder, price, t, extra from bid;

-- q1
select auction, bidder, euros, t, extra from bid;

-- q2
select auction, price from bid where mod(auction, 123) = 0;

-- q3
select p.name, p.city, p.state, a.id from auction a join person p on a.seller = p.id
where a.category = 10 and p.state in ('or', 'id', 'ca');

-- q4
select category, sum(price) / count(*)
from (select category, max(price) as price from pairs where t between opens and expires group by id, category)
group by category;

-- q5
select c.auction, c.bids, c.window_end from counts c
join (select max(bids) as most, window_start, window_end from counts group by window_start, window_end) m
on c.window_start = m.window_start and c.window_end = m.window_end and c.bids = m.most;

-- q7
select b.auction, b.price, b.bidder, b.t, b.extra from bid b
join (select max(price) as highest, window_time as last_time from table(tumble(table bid, descriptor(ts), interval '10' second))
    group by window_start, window_end, window_time) w
on b.price = w.highest and b.ts between w.last_time - interval '9.999' second and w.last_time;

-- q8
select p.id, p.name, p.window_start
from (select id, name, window_start, window_end from table(tumble(table person, descriptor(ts), interval '10' second))
    group by id, name, window_start, window_end) p
join (select seller, window_start, window_end from table(tumble(table auction, descriptor(ts), interval '10' second))
    group by seller, window_start, window_end) a
on p.id = a.seller and p.window_start = a.window_start and p.window_end = a.window_end;

-- q9
select id as winner, * from (select *, row_number() over (partition by id order by price desc, t) as n
    from pairs where t between opens and expires)
where n <= 1;

-- q10
select auction, bidder, price, channel, url, t, extra, dt, hm from bid;

-- q11
select bidder, count(*), session_start(ts, interval '10' second), session_end(ts, interval '10' second)
from bid group by bidder, session(ts, interval '10' second);

-- q12
select bidder, count(*), cast(window_start as timestamp(3)), cast(window_end as timestamp(3))
from table(tumble(table bid, descriptor(pt), interval '10' second)) group by bidder, window_start, window_end;

-- q13
select b.auction, b.bidder, b.price, b.t, s.text
from bid b join side_input for system_time as of b.pt as s on mod(b.auction, cast(10000 as bigint)) = s.id;

-- q14
select auction, bidder, euros,
    case when hour(ts) between 8 and 18 then 'dayTime' when hour(ts) <= 6 or hour(ts) >= 20 then 'nightTime' else 'otherTime' end,
    t, extra, letters(extra)
from bid where euros > 1000000 and euros < 50000000;

-- q15
select dt, count(*),
    count(*) filter (where price < 10000),
    count(*) filter (where price >= 10000 and price < 1000000),
    count(*) filter (where price >= 1000000),
    count(distinct bidder),
    count(distinct bidder) filter (where price < 10000),
    count(distinct bidder) filter (where price >= 10000 and price < 1000000),
    count(distinct bidder) filter (where price >= 1000000),
    count(distinct auction),
    count(distinct auction) filter (where price < 10000),
    count(distinct auction) filter (where price >= 10000 and price < 1000000),
    count(distinct auction) filter (where price >= 1000000)
from bid group by dt;

-- q16
select channel, dt, max(hm), count(*),
    count(*) filter (where price < 10000),
    count(*) filter (where price >= 10000 and price < 1000000),
    count(*) filter (where price >= 1000000),
    count(distinct bidder),
    count(distinct bidder) filter (where price < 10000),
    count(distinct bidder) filter (where price >= 10000 and price < 1000000),
    count(distinct bidder) filter (where price >= 1000000),
    count(distinct auction),
    count(distinct auction) filter (where price < 10000),
    count(distinct auction) filter (where price >= 10000 and price < 1000000),
    count(distinct auction) filter (where price >= 1000000)
from bid group by channel, dt;

-- q17
select auction, dt, count(*),
    count(*) filter (where price < 10000),
    count(*) filter (where price >= 10000 and price < 1000000),
    count(*) filter (where price >= 1000000),
    min(price), max(price), sum(price) / count(*), sum(price)
from bid group by auction, dt;

-- q18
select bidder as of_bidder, auction as on_auction, auction, bidder, price, channel, url, t, extra
from (select *, row_number() over (partition by bidder, auction order by ts desc) as n from bid) where n <= 1;

-- q19
select auction as on_auction, n, auction, bidder, price, channel, url, t, extra
from (select auction, bidder, price, channel, url, t, extra, row_number() over (partition by auction order by price desc) as n from bid)
where n <= 10;

-- q20
select * from pairs where category = 10;

-- q21
select * from (select auction, bidder, price, channel,
    case lower(channel) when 'apple' then '0' when 'google' then '1' when 'facebook' then '2' when 'baidu' then '3'
    else regexp_extract(url, '&channel_id=([^&]*)', 1) end as id from bid)
where id is not null;

-- q22
select auction, bidder, price, channel, split_index(url, '/', 3), split_index(url, '/', 4), split_index(url, '/', 5) from bid;
