/*
 * Synchronous writes by two harts: firmware/khv/fifo.c, kernel-module/doorbell.c, and khv-transport's
 * slot/control.rs. A hart's deadline may pass at any time.
 */

#include "doorbell.pml"

/* SlotPage. A request's tag is followed by the write's number. */
byte request_tag, request_write, reply_tag, resets, resets_done;
/* struct khv_slot */
bit busy, overdue;
byte tag;

/* Writes are numbered in the order of their turns. */
#define WRITES 3
byte writes, applied;
/* The latest write that was dropped, and the latest of those for which the device has been reset. */
byte dropped, forgiven;

/* khv_sync_access and ask_daemon */
active [2] proctype hart()
{
	byte write;
	bit was;

end:	do
	:: d_step {
#ifdef WITHOUT_TURNS
		writes < WRITES
#else
		writes < WRITES && !busy
#endif
		-> busy = 1; writes++; write = writes
	   }
	   if
#ifndef WITHOUT_WAITING_FOR_AN_OVERDUE_REPLY
	   :: overdue && reply_tag != tag ->
#ifndef WITHOUT_RESET_FOR_A_DROPPED_WRITE
	      d_step { resets++; dropped = write }
#endif
	      push(was)
#endif
	   :: else ->
	      d_step { overdue = 0; tag++; request_tag = tag; request_write = write }
	      push(was);
	      if
	      :: d_step { reply_tag == tag -> assert(applied >= write) }
	      :: overdue = 1
	      fi
	   fi;
	   d_step { write = 0; busy = 0 }
	od
}

inline read_request()
{
	d_step { its_tag = request_tag; write = request_write }
}

active proctype control()
{
	byte its_tag, write, asked, missed;

	do
	:: {
		bind();
		do
		:: eventfd = 0;
#ifndef WITHOUT_CLEARING_BEFORE_THE_LOOK
		   fifo = 0;
#endif
#ifndef WITHOUT_READING_THE_REQUEST_FIRST
		   read_request();
#endif
		   d_step { asked = resets; missed = dropped }
		   if
		   :: asked != resets_done -> forgiven = missed; resets_done = asked
		   :: else
		   fi;
#ifdef WITHOUT_READING_THE_REQUEST_FIRST
		   read_request();
#endif
		   if
		   :: its_tag != reply_tag ->
		      /* A successor may repeat a write. None is skipped without a reset. */
		      d_step {
			assert(write == applied || write == applied + 1 || write <= forgiven + 1);
			applied = write
		      }
		      reply_tag = its_tag
		   :: else
		   fi;
#ifdef WITHOUT_CLEARING_BEFORE_THE_LOOK
		   fifo = 0;
#endif
		   d_step { its_tag = 0; write = 0; asked = 0; missed = 0 }
end_asleep:	   eventfd
		od
	   } unless { killed };
	   d_step { its_tag = 0; write = 0; asked = 0; missed = 0 }
	   release()
	od
}

/* When nothing can move any more, nothing is left to do. */
active proctype observer()
{
	timeout -> assert(writes == WRITES && reply_tag == request_tag && resets_done == resets)
}
