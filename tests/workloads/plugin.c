/* Loaded by the "plugins" shape of frameless.c. Builds with different values of FRAME_BYTES have
 * one size and one layout, and differ in their unwind tables. */

void run(void (*function)(long), long turns)
{
	/* By another build's table, the caller would be this bait. */
	void *volatile bait[FRAME_BYTES / 8];

	for (int i = 0; i < FRAME_BYTES / 8; i++)
		bait[i] = (char *)function + 1;
	function(turns);
	bait[0] = bait[1];
}
