/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * A guest's 16550, after National Semiconductor's data sheet of the PC16550D.
 *
 * A driver touches a register for every byte, so the registers are here, and
 * no access waits for the root. Bytes leave through a ring, and the
 * transmitter is always empty. A daemon, if there is one, reads that ring and
 * supplies the input.
 */

#include "khv.h"

enum { DATA, IER, IIR_OR_FCR, LCR, MCR, LSR, MSR, SCRATCH };

#define IER_RECEIVED	   0x01
#define IER_TRANSMITTED	   0x02
#define IIR_NONE	   0x01
#define IIR_TRANSMITTED	   0x02
#define IIR_RECEIVED	   0x04
#define IIR_FIFOS	   0xc0
#define FCR_ENABLE	   0x01
#define FCR_RESET_RECEIVER 0x02
#define LCR_DIVISOR	   0x80
#define MCR_LOOP	   0x10
#define LSR_DATA_READY	   0x01
#define LSR_EMPTY	   0x60
/* Carrier, data set ready, and clear to send. */
#define MSR_CONNECTED 0xb0

#define FIFO_SIZE  sizeof(((struct khv_serial *)0)->fifo)
#define MOST_INPUT 7
/*
 * A driver that has read the line status again this often, with no write in
 * between, is polling for input. One that only waits to transmit reads it once.
 */
#define POLLS_FOR_INPUT 8
#define IDLE_WAKES	4

static void receive(struct khv_serial *serial, u8 byte)
{
	if (serial->count < FIFO_SIZE)
		serial->fifo[(serial->oldest + serial->count++) % FIFO_SIZE] =
			byte;
}

static u8 take(struct khv_serial *serial)
{
	if (!serial->count)
		return 0;
	serial->count--;
	return serial->fifo[serial->oldest++ % FIFO_SIZE];
}

/* Moves what the daemon offers into the FIFO, if the driver is ready for it. */
static void feed(struct khv_guest *guest)
{
	struct khv_serial *serial = &guest->serial;
	u64 *input, word;

	serial->listening |= serial->ier & IER_RECEIVED;
	if (!serial->listening || serial->mcr & MCR_LOOP ||
	    serial->slot == KHV_MAX_SLOTS ||
	    serial->count > FIFO_SIZE - MOST_INPUT)
		return;
	input = &khv_slot_page(guest, serial->slot)->input;
	/* The word is all that is passed on, so it needs no order. */
	word = khv_peek(input);
	if (!word)
		return;
	khv_release(input, 0);
	for (u32 i = 1; i <= (word & MOST_INPUT); i++)
		receive(serial, word >> 8 * i);
	khv_output_notify(guest, KHV_FIFO_INPUT);
}

/* The enabled cause that has the highest priority. */
static u8 cause(const struct khv_serial *serial)
{
	if (serial->ier & IER_RECEIVED && serial->count)
		return IIR_RECEIVED;
	if (serial->ier & IER_TRANSMITTED && serial->transmitted)
		return IIR_TRANSMITTED;
	return IIR_NONE;
}

static u32 source_of(const struct khv_guest *guest)
{
	return guest->traits & KHV_TRAIT_CONSOLE
		       ? KHV_SOURCE_CONSOLE
		       : KHV_SOURCE_SLOTS + khv_peek(&guest->serial.slot);
}

/* Tells whether the interrupt line has changed. */
static bool settle(struct khv_guest *guest)
{
	feed(guest);
	return khv_set_line(guest, source_of(guest),
			    cause(&guest->serial) != IIR_NONE);
}

static void settle_and_unlock(struct khv_hart *self)
{
	if (settle(self->runs))
		khv_plic_unlock(self, self->runs);
	else
		khv_unlock(&self->runs->lock);
}

static u8 read_serial(struct khv_serial *serial, u32 offset)
{
	u8 value = cause(serial), mcr = serial->mcr;

	switch (offset) {
	case DATA:
		return take(serial);
	case IER:
		return serial->ier;
	case IIR_OR_FCR:
		serial->transmitted &= value != IIR_TRANSMITTED;
		return serial->fifos ? value | IIR_FIFOS : value;
	case LCR:
		return serial->lcr;
	case MCR:
		return mcr;
	case LSR:
		return serial->count ? LSR_EMPTY | LSR_DATA_READY : LSR_EMPTY;
	case MSR:
		/* The loop leads DTR to DSR, RTS to CTS, and the two outputs on. */
		return mcr & MCR_LOOP ? (mcr & 1) << 5 | (mcr & 2) << 3 |
						(mcr & 12) << 4
				      : MSR_CONNECTED;
	}
	return offset == SCRATCH ? serial->scratch : 0;
}

static void write_serial(struct khv_guest *guest, u32 offset, u8 value)
{
	struct khv_serial *serial = &guest->serial;
	bool fifos		  = value & FCR_ENABLE;

	switch (offset) {
	case DATA:
		serial->transmitted = true;
		if (serial->mcr & MCR_LOOP) {
			receive(serial, value);
		} else {
			khv_output_put(guest, value);
			khv_output_notify(guest, KHV_FIFO_OUTPUT);
		}
		break;
	case IER:
		/* The transmitter is empty, so enabling its interrupt raises it. */
		serial->transmitted |= value & ~serial->ier & IER_TRANSMITTED;
		serial->ier = value & 0x0f;
		/* Pairs with khv_serial_wake: it posts, or feed finds its input. */
		khv_fence_memory();
		break;
	case IIR_OR_FCR:
		/*
		 * Linux turns the FIFOs on last. What waits by then counts as
		 * having come a moment later.
		 */
		if (fifos ? value & FCR_RESET_RECEIVER : serial->fifos) {
			serial->count = serial->polls = 0;
			/* A driver is starting, and may reset it again. */
			serial->listening = false;
		}
		serial->fifos = fifos;
		break;
	case LCR:
		serial->lcr = value;
		break;
	case MCR:
		serial->mcr = value & 0x1f;
		break;
	case SCRATCH:
		serial->scratch = value;
	}
}

u32 khv_serial_access(struct khv_hart *self, u32 offset, bool write, u8 value)
{
	struct khv_guest *guest	  = self->runs;
	struct khv_serial *serial = &guest->serial;

	khv_lock(&guest->lock);
	serial->polls += offset == LSR && serial->polled;
	serial->polled = !write && (offset == LSR || serial->polled);
	serial->listening |= serial->polls == POLLS_FOR_INPUT;
	serial->idle_wakes = 0;
	if (!write)
		feed(guest);
	if (offset <= IER && serial->lcr & LCR_DIVISOR)
		value = serial->divisor[offset] =
			write ? value : serial->divisor[offset];
	else if (write)
		write_serial(guest, offset, value);
	else
		value = read_serial(serial, offset);
	settle_and_unlock(self);
	return value;
}

/* The next byte of input for the SBI's console, or -1. */
int khv_serial_key(struct khv_hart *self)
{
	struct khv_guest *guest = self->runs;
	int key;

	if (!(guest->traits & KHV_TRAIT_CONSOLE))
		return -1;
	khv_lock(&guest->lock);
	guest->serial.listening = true;
	feed(guest);
	key = guest->serial.count ? take(&guest->serial) : -1;
	settle_and_unlock(self);
	return key;
}

/*
 * Wakes that bring nothing would kick a hart unseen, and without end. A
 * spurious interrupt ends that, until the guest has dealt with it.
 */
void khv_serial_settle(struct khv_guest *guest)
{
	settle(guest);
	if (cause(&guest->serial) == IIR_NONE &&
	    ++guest->serial.idle_wakes >= IDLE_WAKES) {
		guest->serial.idle_wakes = 0;
		khv_plic_edge(&guest->plic,
			      khv_source(guest, source_of(guest)));
	}
}

/*
 * The daemon in this slot has come, or has input. A driver that wants no
 * interrupt for that finds it with its next access.
 */
void khv_serial_wake(struct khv_guest *guest, u32 slot)
{
	khv_release(&guest->serial.slot, slot);
	/* Pairs with the one in write_serial. */
	khv_fence_memory();
	if (khv_peek(&guest->serial.ier) & IER_RECEIVED)
		khv_post(guest, KHV_POST_SERIAL, source_of(guest));
}

/* Finds a daemon that came before the guest ran. */
void khv_serial_start(struct khv_guest *guest)
{
	/* Pairs with the one in khv_inject, by which a later daemon says so. */
	khv_fence_memory();
	for (u32 slot = 0; slot < KHV_MAX_SLOTS; slot++) {
		if (khv_peek(&khv_slot_page(guest, slot)->kind) ==
		    KHV_SLOT_SERIAL) {
			khv_release(&guest->serial.slot, slot);
			return;
		}
	}
}
