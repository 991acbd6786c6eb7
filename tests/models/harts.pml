/*
 * The root lends two harts, runs a guest on them twice, and takes them back: kernel-module/harts.c,
 * and firmware/khv/{harts,park,events,guest,trap}.c. The guest starts and stops harts, asks for remote
 * fences, powers off, or spins. The root must get to its end, with every hart.
 *
 * Memory is sequentially consistent here. The barriers that make it so are commented in the code.
 * What the guest's lock guards is one step, since no hart waits while it holds that.
 */

#define RUNS	2
/* The calls that the guest makes in each. */
#define CALLS	3

#define FENCE	1
#define LEAVE	2

mtype = { ROOT, PARKED, GUEST, STARTED, STOPPING, STOPPED, STARTING, RUNNING };

/* struct khv_hart. With two harts, a fence is asked for by the other one. */
mtype place[2] = ROOT;
byte events[2];
bit fence_asked[2];
bit kicked[2];
/* OpenSBI's state of the hart, and whether it is to start in khv_park. */
mtype hsm[2] = STARTED;
bit lent[2];

bit locked;		/* khv.lock */
mtype state = STOPPED;	/* the guest's */
bit reported;		/* the doorbell has rung for its stop */
byte calls;

#define lock()		d_step { !locked -> locked = 1 }
#define unlock()	locked = 0
#define other		(1 - me)

/* khv_hart_start */
inline start(hart)
{
	d_step { assert(events[hart] == 0); place[hart] = GUEST }
	kicked[hart] = 1
}

inline post(hart, event)
{
	if
	:: place[hart] == GUEST -> events[hart] = events[hart] | event; kicks = kicks | 1 << hart
	:: else
	fi
}

/* unlock_and_kick. By then a hart may have left. */
inline kick()
{
	do
	:: d_step { kicks & 1 -> kicked[0] = 1; kicks = kicks & 2 }
	:: d_step { kicks == 2 -> kicked[1] = 1; kicks = 0 }
	:: !kicks -> break
	od
}

/* khv_guest_stop */
inline stop_guest()
{
	lock();
	d_step {
		if
		:: state == RUNNING -> state = STOPPING; post(0, LEAVE); post(1, LEAVE)
		:: else
		fi
	}
	kick();
	unlock()
}

/* khv_serve */
inline serve()
{
#ifdef WITHOUT_LEAVE_STAYING_SET
	d_step { got = events[me]; events[me] = 0 }
#else
	d_step { got = events[me]; events[me] = got & LEAVE }
#endif
	if
	:: got & FENCE -> fence_asked[me] = 0
	:: else
	fi
}

/* khv_remote_fence */
inline remote_fence()
{
	d_step { fence_asked[other] = place[other] == GUEST; post(other, FENCE) }
	kick();
	do
	:: !fence_asked[other] -> break
#ifndef WITHOUT_SERVING_WHILE_WAITING
	/* A spin that finds nothing new changes nothing. */
	:: fence_asked[other] && (events[me] & FENCE) -> serve()
#endif
	od
}

/* khv_hart_leave */
inline leave()
{
	lock();
	d_step {
#ifndef WITHOUT_CLEARING_EVENTS
		events[me] = 0;
#endif
		place[me] = PARKED;
		got = 0
	}
#ifndef WITHOUT_SERVING_FENCES_ON_LEAVING
	fence_asked[me] = 0;
#endif
	if
	:: place[other] != GUEST -> d_step { state = STOPPED; reported = 1 }
	:: else
	fi;
	unlock()
}

/* Returns when the hart is to leave. */
inline run_guest()
{
#ifndef WITHOUT_SERVING_BEFORE_ENTERING
	serve();
#endif
	do
	:: got & LEAVE -> break
	:: else ->
	   if
	   :: kicked[me] ->
#ifdef WITHOUT_CLEARING_THE_KICK_FIRST
	      serve(); kicked[me] = 0; goto served
#else
	      kicked[me] = 0
#endif
	   :: d_step { calls > 0 -> calls-- }
	      if
	      :: remote_fence()
	      :: break		/* HSM stop */
	      :: stop_guest()	/* power-off */
	      :: lock();	/* HSM start */
		 if
#ifdef WITHOUT_REFUSING_STARTS_WHILE_STOPPING
		 :: place[other] == PARKED -> start(other)
#else
		 :: place[other] == PARKED && state == RUNNING -> start(other)
#endif
		 :: else
		 fi;
		 unlock()
	      fi
	   fi;
	   /* khv_trap_exit */
	   serve();
served:	   skip
	od
}

active [2] proctype firmware()
{
	byte me = _pid, got, kicks;
	mtype mine;

end:	do
	:: d_step { hsm[me] == STOPPING -> hsm[me] = STOPPED }
	/* The warm start drops a kick. */
	:: d_step { hsm[me] == STARTING -> hsm[me] = STARTED; kicked[me] = 0 }
	   /* khv_park */
	   do
	   :: !lent[me] -> break
	   :: else ->
	      d_step { !locked -> mine = place[me] }
	      if
	      :: d_step { mine == ROOT -> mine = 0; lent[me] = 0; hsm[me] = STOPPING }
		 break
	      :: d_step { mine == PARKED && kicked[me] -> mine = 0; kicked[me] = 0 }
	      :: d_step { mine == GUEST -> mine = 0 }
		 run_guest();
		 leave()
	      fi
	   od
	od
}

inline await_stop(hart)
{
#ifdef WITHOUT_AWAITING_THE_STOP
	skip
#else
	hsm[hart] == STOPPED
#endif
}

inline lend(hart)
{
	hsm[hart] = STOPPING;	/* remove_cpu */
	await_stop(hart);
	lock();
	d_step { assert(hsm[hart] == STOPPED); lent[hart] = 1; hsm[hart] = STARTING }
	place[hart] = PARKED;
	unlock()
}

inline take_back(hart)
{
	lock();
	d_step { assert(place[hart] == PARKED && !fence_asked[hart]); place[hart] = ROOT }
#ifndef WITHOUT_KICK_ON_RETURNING
	kicked[hart] = 1;
#endif
	unlock();
	await_stop(hart);
	d_step { assert(hsm[hart] == STOPPED); hsm[hart] = STARTING }	/* add_cpu */
	hsm[hart] == STARTED
}

active proctype root()
{
	byte runs, kicks;

	lend(0);
	do
	:: runs < RUNS ->
	   lock();
	   d_step { state = RUNNING; reported = 0; calls = CALLS; runs++ }
	   start(0);
	   unlock();
	   /* The second hart joins the pool while the guest runs. */
	   if
	   :: place[1] == ROOT -> lend(1)
	   :: else
	   fi;
	   stop_guest();
	   reported
	:: else -> break
	od;
	take_back(0);
	take_back(1)
}
