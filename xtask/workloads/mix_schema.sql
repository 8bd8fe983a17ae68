-- A small shop, for mix_statements.sql.
CREATE TABLE customer (id integer PRIMARY KEY, name text, city text, credit integer);
CREATE TABLE product (id integer PRIMARY KEY, title text, kind integer, price numeric(8, 2), stock integer);
CREATE TABLE sale (id integer PRIMARY KEY, customer integer, product integer, amount integer, day integer, note text);
INSERT INTO customer WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 3000) SELECT i, 'name-' || (i * 7919 % 10007), 'city-' || (i * 31 % 97), i * 13 % 500 FROM n;
INSERT INTO product WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 2000) SELECT i, 'Thing ' || (i * 104729 % 9973), i % 23, (i * 37 % 9000) / 4.0, i % 50 FROM n;
INSERT INTO sale WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 25000) SELECT i, i * 7907 % 3000 + 1, i * 613 % 2000 + 1, i % 9 + 1, i / 70, 'n' || (i % 777) FROM n;
CREATE INDEX sale_customer ON sale (customer);
CREATE INDEX sale_product ON sale (product, day);
CREATE INDEX customer_name ON customer (name);
CREATE INDEX customer_city ON customer (city);
ANALYZE;
