/*
 * What notify.pml and access.pml share: one bit of a slot's FIFO, the doorbell, and a daemon that is
 * killed at any point.
 *
 * Memory is sequentially consistent here. The barriers that make it so are commented in the code.
 */

#define KILLS 1

bit fifo;		/* this bit of SlotPage::fifo */
byte pending;		/* GuestPage::pending */
bit doorbell;		/* the edge, until the root takes the interrupt */
bit bound, eventfd;
bit killed;
byte kills;

#define OUR_SLOT	1
#define OTHER_SLOT	2

/* khv_ring */
inline ring(why, was)
{
	d_step { was = pending != 0; pending = pending | why }
	d_step { doorbell = doorbell || !was; was = 0 }
}

/* khv_fifo_push */
inline push(was)
{
	if
	:: d_step { !fifo -> fifo = 1 }
	   ring(OUR_SLOT, was)
	:: fifo
	fi
}

/* answer, in kernel-module/doorbell.c. Its lock only takes interleavings away, and is left out. */
active proctype module()
{
	byte why;

end:	do
	:: d_step { doorbell -> doorbell = 0 }
#ifdef WITHOUT_EXCHANGE
	   why = pending;
	   pending = 0;
#else
	   d_step { why = pending; pending = 0 }
#endif
	   d_step { why = (why & OUR_SLOT) && fifo }
	   d_step { eventfd = eventfd || (why && bound); why = 0 }
	od
}

/* bind_wake, with a new daemon's own eventfd */
inline bind()
{
	bound = 1;
	eventfd = eventfd || fifo
}

/* khv_slot_release */
inline release()
{
	d_step { bound = 0; eventfd = 0; killed = 0 }
}

active proctype killer()
{
end:	do
	:: break
	:: d_step { kills < KILLS && !killed -> kills++; killed = 1 }
	od
}
