//! A shop that takes orders in an in-memory SQLite database.
//!
//! For each line on standard input, it serves one round of orders and prints their number and a digest of all query
//! results. Every round is the same and is rolled back, so the digest never changes.

use std::error::Error;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};

use rusqlite::Connection;
use rusqlite::types::ValueRef;

const ORDERS_PER_ROUND: u64 = 200;

fn main() -> Result<(), Box<dyn Error>> {
    let mut database = Connection::open_in_memory()?;
    database.execute_batch(include_str!("schema.sql"))?;
    for request in io::stdin().lines() {
        request?;
        let round = database.transaction()?;
        let mut digest = DefaultHasher::new();
        for statement in (0..ORDERS_PER_ROUND).flat_map(order) {
            run(&round, &statement, &mut digest)?;
        }
        round.rollback()?;
        writeln!(io::stdout(), "{ORDERS_PER_ROUND} {:016x}", digest.finish())?;
    }
    Ok(())
}

/// The statements of one order.
fn order(sale: u64) -> [String; 6] {
    let (customer, first, second) = (sale * 613 % 1000, sale * 271 % 1000, sale * 839 % 1000);
    [
        format!("INSERT INTO sale VALUES ({sale}, {customer}, json_object('gift', {sale} % 7 = 0))"),
        format!("INSERT INTO item VALUES ({sale}, {first}, 1 + {sale} % 3), ({sale}, {second}, 2)"),
        format!(
            "UPDATE customer SET spent = spent + (SELECT sum(cents * quantity) FROM item \
             JOIN product ON product.id = product WHERE sale = {sale}) WHERE id = {customer} RETURNING spent"
        ),
        format!(
            "SELECT upper(title), sum(quantity), min(stock), note ->> 'gift' FROM sale JOIN item ON sale = sale.id \
             JOIN product ON product.id = product WHERE customer = {customer} GROUP BY title ORDER BY 2 DESC, 1"
        ),
        format!(
            "SELECT name, rank() OVER (ORDER BY spent DESC) FROM customer WHERE region = {customer} % 100 \
             AND name LIKE 'cust%' ORDER BY 2, 1 LIMIT 3"
        ),
        format!("SELECT count(*), avg(cents) FROM product WHERE id BETWEEN {first} AND {first} + 10 AND stock > 498"),
    ]
}

fn run(database: &Connection, sql: &str, digest: &mut impl Hasher) -> rusqlite::Result<()> {
    let mut statement = database.prepare(sql)?;
    let columns = statement.column_count();
    let mut rows = statement.query([])?;
    while let Some(row) = rows.next()? {
        for column in 0..columns {
            match row.get_ref(column)? {
                ValueRef::Null => digest.write_u8(0),
                ValueRef::Integer(value) => value.hash(digest),
                ValueRef::Real(value) => value.to_bits().hash(digest),
                ValueRef::Text(bytes) | ValueRef::Blob(bytes) => bytes.hash(digest),
            }
        }
    }
    Ok(())
}
