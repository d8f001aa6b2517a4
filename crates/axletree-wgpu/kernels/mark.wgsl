// Ends each command buffer, and counts it. One that the driver abandons is then missing from the count.

fn work(group: u32) {
    status_put_word(p.status.start + 4, status_word(p.status.start + 4) + 1);
}
