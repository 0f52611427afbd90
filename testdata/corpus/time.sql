-- The timing workload: a road network. It shares no table or query with train.sql.
CREATE TABLE town(id INTEGER PRIMARY KEY, label TEXT, region INTEGER, x REAL, y REAL);
CREATE TABLE road(source INTEGER, target INTEGER, length INTEGER, surface TEXT, PRIMARY KEY (source, target));
CREATE TABLE trip(id INTEGER PRIMARY KEY, town INTEGER, driver TEXT, load INTEGER, hour INTEGER);
CREATE INDEX trip_driver ON trip(driver, hour);
WITH RECURSIVE n(i) AS (VALUES (0) UNION ALL SELECT i + 1 FROM n LIMIT 4000)
INSERT INTO town SELECT i, char(65 + i % 26) || lower(hex(i * 2654435761 % 99991)), i * 11 % 60, i * 71 % 1000 / 3.0, i * 97 % 1000 / 7.0 FROM n;
INSERT OR IGNORE INTO road SELECT id, (id * k.column1 + 17) % 4000, 1 + id * k.column1 % 83, iif(id % 5, 'paved', 'gravel')
FROM town, (VALUES (3), (29), (211), (1013)) AS k;
WITH RECURSIVE n(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n LIMIT 26000)
INSERT INTO trip SELECT i, i * 48271 % 4000, printf('driver-%d', i * 389 % 811), i * i % 97, i * 7 % 24 FROM n;
CREATE INDEX trip_town ON trip(town);
WITH RECURSIVE reach(town, hops) AS (VALUES (1, 0) UNION SELECT target, hops + 1 FROM reach JOIN road ON source = town WHERE hops < 9)
SELECT hops, count(*) FROM reach GROUP BY hops;
SELECT a.region, count(*), sum(r.length), round(avg(abs(a.x - b.x) + abs(a.y - b.y)), 2)
FROM road r JOIN town a ON a.id = r.source JOIN town b ON b.id = r.target GROUP BY a.region ORDER BY 3 DESC, 1 LIMIT 5;
SELECT driver, sum(load), count(DISTINCT region) FROM trip JOIN town ON town.id = trip.town GROUP BY driver ORDER BY 2 DESC, 1 LIMIT 5;
SELECT label, (SELECT max(load) FROM trip WHERE town = t.id AND hour BETWEEN 6 AND 18) AS peak FROM town t ORDER BY peak DESC, label LIMIT 5;
SELECT count(*), min(driver) FROM trip WHERE driver LIKE '%-1_3' OR town IN (SELECT source FROM road WHERE surface = 'gravel' AND length > 70);
SELECT max(running) FROM (SELECT sum(length) OVER (PARTITION BY surface ORDER BY source, target ROWS 10 PRECEDING) AS running FROM road);
UPDATE trip SET hour = (hour + 5) % 24, load = load + 1 WHERE town % 4 = 1;
DELETE FROM trip WHERE load < 15;
SELECT hour, count(*), sum(load), max(substr(driver, 8)) FROM trip GROUP BY hour ORDER BY 3, 1 LIMIT 5;
