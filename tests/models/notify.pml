/*
 * A queue, from the driver's notify to its interrupt: firmware/khv/fifo.c, kernel-module/doorbell.c,
 * and khv-transport's worker. A lost wake-up leaves the driver waiting, which is an invalid end state.
 *
 * WITHOUT_EXCHANGE is a switch of doorbell.pml.
 */

#include "doorbell.pml"

#define REQUESTS 2

byte available, used;
bit kicks_wanted = 1;
bit interrupt;

active proctype other_slot()
{
	bit was;

	ring(OTHER_SLOT, was)
}

active proctype driver()
{
	byte reaped;
	bit was;

	do
	:: d_step { available < REQUESTS -> available++ }
	   if
	   :: kicks_wanted -> push(was)
	   :: else
	   fi
	:: d_step { interrupt -> interrupt = 0 }
	   reaped = used
	:: reaped == REQUESTS -> break
	/* It may also send nothing more until it has had its answers. */
	:: reaped < available ->
	   do
	   :: reaped == available -> break
	   :: d_step { reaped < available && interrupt -> interrupt = 0 }
	      reaped = used
	   od
	od
}

/* Worker::process */
inline process()
{
	kicks_wanted = 0;
	seen = available;
	if
	:: seen != used -> used = seen; interrupt = 1
	:: else
	fi
}

active proctype worker()
{
	byte seen;

	do
	:: {
		bind();
		/* Worker::start */
		d_step { seen = used; kicks_wanted = 1 }
#ifndef WITHOUT_INTERRUPT_ON_RESUMING
		interrupt = interrupt || used != 0;
#endif
#ifdef WITHOUT_LOOK_ON_STARTING
		goto end_asleep;
#endif
		do
		:: process();
		   if
		   :: available != seen	/* polling found work */
		   :: true ->
		      /* Worker::sleep */
		      kicks_wanted = 1;
#ifdef WITHOUT_CLEARING_BEFORE_THE_LOOK
		      if
		      :: available != seen
		      :: else -> fifo = 0; goto end_asleep
		      fi;
#endif
		      fifo = 0;
		      if
#ifndef WITHOUT_SECOND_LOOK
		      :: available != seen
#endif
		      :: else ->
end_asleep:		 atomic { eventfd -> eventfd = 0 }
		      fi
		   fi
		od
	   } unless { killed };
	   seen = 0;
	   release()
	od
}
