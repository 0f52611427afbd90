-- The training workload: a shop. It touches many parts of SQLite; time.sql is the one to measure.
CREATE TABLE customer(id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, city TEXT COLLATE NOCASE, credit REAL);
CREATE TABLE product(code TEXT PRIMARY KEY, kind INTEGER, price REAL CHECK (price > 0)) WITHOUT ROWID;
CREATE TABLE sale(id INTEGER PRIMARY KEY, customer INTEGER REFERENCES customer ON DELETE CASCADE,
                  code TEXT, amount INTEGER DEFAULT 1, day TEXT, note BLOB);
CREATE TABLE audit(what TEXT, id INTEGER);
PRAGMA foreign_keys = ON;
BEGIN;
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1500)
INSERT INTO customer SELECT i, printf('customer %05d', i * 7919 % 10007), 'City' || (i * 31 % 47), i * 13 % 900 / 4.0 FROM n;
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 400)
INSERT INTO product SELECT 'P' || hex(i), i % 12, 1 + i * 37 % 500 / 8.0 FROM n;
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 12000)
INSERT INTO sale SELECT i, 1 + i * 104729 % 1500, 'P' || hex(1 + i * 613 % 400), 1 + i % 9,
                        date('2020-01-01', '+' || (i * 17 % 700) || ' days'), zeroblob(i % 40) FROM n;
COMMIT;
CREATE INDEX sale_customer ON sale(customer, day);
CREATE INDEX sale_code ON sale(code) WHERE amount > 2;
CREATE VIEW revenue AS SELECT s.customer, s.day, p.kind, s.amount * p.price AS total FROM sale s JOIN product p USING (code);
CREATE TRIGGER log_delete AFTER DELETE ON customer BEGIN INSERT INTO audit VALUES ('deleted', old.id); END;
ANALYZE;
SELECT kind, count(*), round(sum(total), 2), round(avg(total), 3), max(total) FROM revenue GROUP BY kind ORDER BY 3 DESC;
SELECT c.city, round(sum(r.total), 2) FROM customer c LEFT JOIN revenue r ON r.customer = c.id
GROUP BY c.city HAVING count(*) > 10 ORDER BY 2 DESC LIMIT 5;
SELECT strftime('%Y-%m', day) AS month, count(DISTINCT customer) FROM sale GROUP BY month ORDER BY month LIMIT 4 OFFSET 3;
SELECT name FROM customer WHERE name LIKE '%77%' AND city GLOB 'City[1-3]*' ORDER BY upper(name) DESC LIMIT 5;
SELECT count(*) FROM customer c WHERE EXISTS (SELECT 1 FROM sale WHERE customer = c.id AND day BETWEEN '2020-03-01' AND '2020-04-01');
SELECT count(*) FROM sale WHERE code IN (SELECT code FROM product WHERE kind = 3) OR customer IN (5, 50, 500);
SELECT id, rank() OVER w, sum(credit) OVER (w ROWS 2 PRECEDING), lag(name) OVER w
FROM customer WINDOW w AS (PARTITION BY city ORDER BY credit DESC, id) ORDER BY 3 DESC, id LIMIT 4;
SELECT count(*) FROM (SELECT customer FROM sale WHERE amount = 1 UNION SELECT id FROM customer WHERE credit > 200
                      EXCEPT SELECT customer FROM sale WHERE day < '2020-01-20');
SELECT json_group_array(json_object('kind', kind, 'n', n)) FROM (SELECT kind, count(*) AS n FROM product GROUP BY kind LIMIT 3);
SELECT key, value, type FROM json_each('{"a": [1, 2.5], "b": "\u00e9", "c": null}');
SELECT sum(length(replace(substr(name, 3), '0', 'oo'))), total(instr(name, '9')), group_concat(DISTINCT typeof(credit)) FROM customer;
SELECT CASE amount % 3 WHEN 0 THEN 'a' WHEN 1 THEN 'b' ELSE 'c' END AS k, sum(coalesce(nullif(amount, 4), -1) << 2) FROM sale GROUP BY k;
UPDATE sale SET amount = amount + 1, note = CAST(day || code AS BLOB) WHERE id % 3 = 0;
INSERT INTO product VALUES ('P31', 0, 2.5) ON CONFLICT (code) DO UPDATE SET price = price + excluded.price RETURNING *;
SAVEPOINT trial;
DELETE FROM sale WHERE amount > 4;
SELECT count(*) FROM sale;
ROLLBACK TO trial;
RELEASE trial;
DELETE FROM customer WHERE id % 11 = 0;
SELECT (SELECT count(*) FROM audit), count(*), sum(amount) FROM sale;
ALTER TABLE sale RENAME COLUMN note TO remark;
ALTER TABLE customer ADD COLUMN level INTEGER DEFAULT 3;
-- fails
INSERT INTO product VALUES ('free', 1, 0);
-- fails
INSERT INTO sale(customer) VALUES (99999);
-- fails
SELECT nothing FROM nowhere WHERE;
DROP INDEX sale_code;
VACUUM;
PRAGMA integrity_check;
