CREATE TABLE customer (id INTEGER PRIMARY KEY, name TEXT NOT NULL, region INTEGER NOT NULL, spent INTEGER NOT NULL);
CREATE TABLE product (id INTEGER PRIMARY KEY, title TEXT NOT NULL, cents INTEGER NOT NULL, stock INTEGER NOT NULL);
CREATE TABLE sale (id INTEGER PRIMARY KEY, customer INTEGER NOT NULL REFERENCES customer, note TEXT);
CREATE TABLE item (
    sale INTEGER NOT NULL REFERENCES sale,
    product INTEGER NOT NULL REFERENCES product,
    quantity INTEGER NOT NULL CHECK (quantity > 0)
);
CREATE INDEX sale_by_customer ON sale (customer);
CREATE INDEX item_by_sale ON item (sale);
CREATE INDEX customer_by_region ON customer (region, spent);

CREATE TRIGGER take_stock AFTER INSERT ON item BEGIN
    UPDATE product SET stock = stock - new.quantity WHERE id = new.product;
END;

WITH RECURSIVE n (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < 999)
INSERT INTO customer SELECT i, printf('customer %04d', i), i % 100, 0 FROM n;
INSERT INTO product SELECT id, printf('product %x', id * 7919), 100 + id * 37 % 900, 500 FROM customer;
