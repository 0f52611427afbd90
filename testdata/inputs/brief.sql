-- Short enough to trace, and free of anything random.
CREATE TABLE item(id INTEGER PRIMARY KEY, kind TEXT, price REAL);
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 400)
INSERT INTO item SELECT i, printf('kind-%d', i * 31 % 17), i * 1.25 FROM n;
CREATE INDEX by_kind ON item(kind, price);
UPDATE item SET price = price / 2 WHERE kind LIKE '%-1_';
DELETE FROM item WHERE id % 9 = 0;
SELECT kind, count(*), sum(price) FROM item GROUP BY kind ORDER BY 3 DESC LIMIT 4;
SELECT count(*) FROM item a JOIN item b ON a.kind = b.kind AND a.price < b.price WHERE a.id < 40;
-- fails
INSERT INTO item VALUES (1, 'again', 0);
